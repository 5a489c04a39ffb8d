// Checks a checkpoint, a receipt and a consistency proof with Go's reference packages, and prints the
// receipt's leaf. It shares no code with Muster.
//
// Usage: verify KEY CHECKPOINT RECEIPT PROOF
package main

import (
	"encoding/base64"
	"errors"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func check(what string, err error) {
	if err != nil {
		log.Fatalf("%s: %v", what, err)
	}
}

func read(path string) string {
	text, err := os.ReadFile(path)
	check(path, err)
	return string(text)
}

// field returns the rest of a line that must begin with key.
func field(line, key string) string {
	if !strings.HasPrefix(line, key+" ") {
		check(key, errors.New("the line is missing"))
	}
	return line[len(key)+1:]
}

func number(text string) int64 {
	value, err := strconv.ParseInt(text, 10, 64)
	check("number", err)
	return value
}

func hashes(lines []string) (all []tlog.Hash) {
	for _, line := range lines {
		hash, err := tlog.ParseHash(line)
		check("hash", err)
		all = append(all, hash)
	}
	return all
}

func openCheckpoint(text string, key note.Verifier) tlog.Tree {
	opened, err := note.Open([]byte(text), note.VerifierList(key))
	check("checkpoint", err)
	lines := strings.Split(opened.Text, "\n")
	if lines[0] != key.Name() {
		check("checkpoint", errors.New("the origin is not the key's name"))
	}
	return tlog.Tree{N: number(lines[1]), Hash: hashes(lines[2:3])[0]}
}

// openProof returns the lines of a proof, and the tree of the checkpoint that follows them.
func openProof(text string, key note.Verifier) ([]string, tlog.Tree) {
	proof, checkpoint, _ := strings.Cut(text, "\n\n")
	return strings.Split(proof, "\n"), openCheckpoint(checkpoint, key)
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 5 {
		log.Fatal("usage: verify KEY CHECKPOINT RECEIPT PROOF")
	}
	key, err := note.NewVerifier(strings.TrimSpace(read(os.Args[1])))
	check("key", err)
	old := openCheckpoint(read(os.Args[2]), key)

	lines, tree := openProof(read(os.Args[3]), key)
	if lines[0] != "c2sp.org/tlog-proof@v1" {
		check("receipt", errors.New("not a tlog-proof"))
	}
	leaf, err := base64.StdEncoding.DecodeString(field(lines[1], "extra"))
	check("receipt", err)
	index := number(field(lines[2], "index"))
	check("receipt", tlog.CheckRecord(hashes(lines[3:]), tree.N, tree.Hash, index, tlog.RecordHash(leaf)))

	lines, tree = openProof(read(os.Args[4]), key)
	oldSize := number(field(lines[0], "old"))
	check("consistency", tlog.CheckTree(hashes(lines[1:]), tree.N, tree.Hash, oldSize, old.Hash))
	fmt.Print(string(leaf))
}

#!/usr/bin/env python3
"""Checks a copy of a Muster log's checksums and hash chain, from docs/log-format.md alone.

Usage: verify_log.py LOG_FOLDER [HEAD_FILE]. It needs the `blake3` package.
"""

import json
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

Fields = dict[int, list[int | bytes]]


class Flaw(Exception):
    pass


def varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def fields(data: bytes) -> Fields:
    """A protobuf message by field number. The log's own have only integers and bytes."""
    found: Fields = {}
    at = 0
    while at < len(data):
        tag, at = varint(data, at)
        number, at = varint(data, at)
        is_bytes = tag & 7 == 2
        found.setdefault(tag >> 3, []).append(data[at : at + number] if is_bytes else number)
        at += number if is_bytes else 0
    return found


def integer(message: Fields, number: int) -> int | None:
    return next((it for it in message.get(number, []) if isinstance(it, int)), None)


def blobs(message: Fields, number: int) -> list[bytes]:
    return [it for it in message.get(number, []) if isinstance(it, bytes)]


def frames(folder: Path, number: int) -> Iterator[tuple[str, Fields]]:
    """Each frame of one segment, and where it is."""
    path = folder / f"{number:010}.log"
    data = path.read_bytes()
    magic, version, own_number, _, salt, crc = struct.unpack_from("<8sIQQ8sI", data)
    if (magic, version, own_number, crc) != (b"MUSTRLOG", 1, number, zlib.crc32(data[:36])):
        raise Flaw(f"{path}: the header is damaged")
    at = 40
    while at < len(data):
        place, prefix = f"{path} at offset {at}", salt + struct.pack("<Q", at)
        magic, length, *crcs = struct.unpack_from("<4sIII", data, at)
        payload = data[at + 16 : at + 16 + length]
        due = [zlib.crc32(prefix + payload), zlib.crc32(prefix + data[at : at + 12])]
        if magic != b"FRAM" or crcs != due:
            raise Flaw(f"{place}: the frame is damaged")
        yield place, fields(payload)
        at += 16 + length


def committed_hashes(folder: Path) -> list[bytes]:
    hashes: list[bytes] = []
    committed, segment, is_sealed = 0, 0, True
    while is_sealed:
        segment, is_sealed = segment + 1, False
        for place, frame in frames(folder, segment):
            cut = integer(frame, 2)
            if is_sealed or (cut is not None and cut < committed):
                raise Flaw(f"{place}: it follows a seal, or discards committed entries")
            del hashes[len(hashes) if cut is None else cut :]
            for entry in map(fields, blobs(frame, 3)):
                term, index = integer(entry, 1) or 0, integer(entry, 2) or 0
                linked = (hashes[-1] if hashes else bytes(32)) + struct.pack("<QQ", term, index)
                hashes.append(blake3(linked + b"".join(blobs(entry, 3))).digest())
                if (index, blobs(entry, 4)) != (len(hashes) - 1, hashes[-1:]):
                    raise Flaw(f"{place}: the chain breaks at #{len(hashes) - 1}")
            if (last := integer(frame, 4)) is not None:
                committed = max(committed, last + 1)
            if committed > len(hashes):
                raise Flaw(f"{place}: it commits entries that are not there")
            is_sealed = bool(integer(frame, 6))
    if not committed or (folder / f"{segment + 2:010}.log").exists():
        raise Flaw(f"{folder}: the log breaks off in segment {segment}")
    return hashes[:committed]


def main(folder: str, head_file: str | None = None) -> None:
    hashes = committed_hashes(Path(folder))
    for line in Path(head_file).read_text().splitlines() if head_file else []:
        head = json.loads(line)
        if hashes[head["index"] :][:1] != [bytes.fromhex(head["hash"])]:
            raise Flaw(f"the log does not hold the head of #{head['index']}")
    print(f"#{len(hashes) - 1} {hashes[-1].hex()}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (Flaw, OSError, IndexError, ValueError, struct.error) as error:
        sys.exit(f"not sound: {error}")

"""Two name servers. One never answers. One, at the address given, knows what /etc/hosts does."""

import socket
import struct
import sys
from pathlib import Path

HEADER_BYTES = 12
TYPE_A = b"\0\1"


def answer(query, hosts):
    end = query.index(0, HEADER_BYTES) + 1
    name = query[HEADER_BYTES + 1 :][: query[HEADER_BYTES]].decode()
    records = []
    if name in hosts and query[end : end + 2] == TYPE_A:
        records.append(struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(hosts[name]))
    flags = 0x8180 if name in hosts else 0x8183
    header = query[:2] + struct.pack("!5H", flags, 1, len(records), 0, 0)
    return header + query[HEADER_BYTES : end + 4] + b"".join(records)


def listen(address):
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((address, 53))
    return server


lines = Path("/etc/hosts").read_text().splitlines()
hosts = {name: address for address, name in map(str.split, lines)}
with listen(hosts["names"]), listen(sys.argv[1]) as second:
    Path("/run/serving").touch()
    while True:
        query, asker = second.recvfrom(512)
        second.sendto(answer(query, hosts), asker)

"""Joins this network namespace to that of a process by two TUN devices, with a delay each way.

It stands in for netem, which not every kernel has. It ends when its input does.
"""

import ctypes
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def device() -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH", b"wan", TUN_WITHOUT_HEADER))
    return descriptor


def main() -> None:
    delay = float(sys.argv[1])
    near = device()
    if ctypes.CDLL(None).setns(os.open(f"/proc/{sys.argv[2]}/ns/net", os.O_RDONLY), 0):
        sys.exit("cannot enter the other namespace")
    far = device()
    print(flush=True)
    packets: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0.0, packets[0][0] - time.monotonic()) if packets else None
        for source in select.select([0, near, far], [], [], wait)[0]:
            if source == 0:
                return
            packet = os.read(source, 1 << 16)
            packets.append((time.monotonic() + delay, near + far - source, packet))
        while packets and packets[0][0] <= time.monotonic():
            _, destination, packet = packets.popleft()
            os.write(destination, packet)


main()

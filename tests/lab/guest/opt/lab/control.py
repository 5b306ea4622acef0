"""Sends one request to the agent's control socket. Under emulation a command takes seconds to start."""

import socket
import sys

with socket.socket(socket.AF_UNIX) as control:
    control.connect(f"{sys.argv[1]}/control.sock")
    control.sendall(f"POST {sys.argv[2]} HTTP/1.0\r\n\r\n".encode())
    answer = control.makefile().read()
    assert " 200 " in answer, answer

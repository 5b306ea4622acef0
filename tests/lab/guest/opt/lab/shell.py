"""Runs the tests' commands. Only the lab's own network namespace can reach it."""

import json
import socketserver
import subprocess


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        done = subprocess.run(["bash", "-ec", json.loads(self.rfile.readline())], capture_output=True)
        answer = done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        self.wfile.write(json.dumps(answer).encode())


socketserver.ThreadingTCPServer(("", 2222), Handler).serve_forever()

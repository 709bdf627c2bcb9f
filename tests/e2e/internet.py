"""Stands in for the internet: files, a few odd paths, three model APIs and a proxy.

It logs each request to the file `log`, and serves the folder `www`.
"""

import json
import socket
import ssl
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WORDS = "stand-in answer"


def anthropic():
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": WORDS}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def openai():
    item = {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": WORDS}]}
    return [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "r"}},
    ]


def google():
    return [{"candidates": [{"content": {"role": "model", "parts": [{"text": WORDS}]}, "finishReason": "STOP"}]}]


def pump(source, sink):
    while chunk := source.recv(65536):
        sink.sendall(chunk)
    sink.shutdown(socket.SHUT_WR)


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, *args):
        super().__init__(*args, directory="www")

    def log_message(self, *args):
        pass

    def note(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = " ".join(f"{name.lower()}={value}" for name, value in self.headers.items())
        with open("log", "a") as log:
            log.write(f"{self.server.server_port} {self.command} {self.path} {headers} {body!r}\n")

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def stream(self, chunks):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(f"{len(chunk):x}\r\n{chunk}\r\n".encode())
        self.wfile.write(b"0\r\n\r\n")

    def drip(self):
        yield "first\n"
        while not Path("go").exists():
            time.sleep(0.01)
        yield "second\n"

    def do_GET(self):
        self.note()
        if self.path == "/echo":
            self.reply(200, str(self.headers), seen=self.headers.get("authorization", ""))
        elif self.path == "/away":
            self.reply(302, "", location="https://other.test/landed")
        elif self.path == "/drip":
            self.stream(self.drip())
        elif self.path == "/socket":
            self.reply(101, "", connection="upgrade", upgrade="websocket")
            self.wfile.write(self.rfile.readline().upper())
        elif self.path.startswith("/v1/responses"):
            self.reply(426, "")
        elif self.path.startswith("http://"):
            self.reply(200, "by proxy")
        else:
            super().do_GET()

    def do_POST(self):
        self.note()
        apis = {"/v1/messages": anthropic, "/v1/responses": openai, "/v1beta/models": google}
        events = next((api() for start, api in apis.items() if self.path.startswith(start)), [])
        names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
        self.stream(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events))

    def do_CONNECT(self):
        self.note()
        if self.path.endswith(":22"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nfirst word")
            self.close_connection = True
            return
        if not self.path.endswith(":443"):
            self.reply(403, "not that port")
            return
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        server = socket.create_connection(("127.0.0.1", 443))
        threading.Thread(target=pump, args=(self.connection, server)).start()
        pump(server, self.connection)
        self.close_connection = True


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.pem", "server.key")
for port in (80, 3128, 443):
    listener = ThreadingHTTPServer(("", port), Handler)
    if port == 443:
        listener.socket = tls.wrap_socket(listener.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=listener.serve_forever).start()

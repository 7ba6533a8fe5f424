import contextlib
import http.server
import threading


class Host(http.server.ThreadingHTTPServer):
    """A web server of the test's own, on loopback, which counts its connections."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            if path == "/silent":
                self.rfile.read()
                self.server.abandoned += 1
                return
            self.send_response({"/to": 302, "/loop": 302, "/missing": 404}.get(path, 200))
            self.send_header("Location", query or path)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(bytes(33 << 20) if path == "/huge" else self.server.image)

        def log_message(self, *_):
            pass

    def __init__(self, image):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.image = image
        self.connections = self.abandoned = 0
        self.authority = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.authority}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

"""An HTTP service whose threads share one detector: python service.py [PORT]

Send it an image, and it answers with the detections as JSON:

    curl --data-binary @scene.png http://127.0.0.1:8000
"""

import json
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from diffdet import Detector, DiffdetError

MAX_BYTES = 32 << 20


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BYTES:
            self.send_error(413, explain=f"Send a Content-Length of at most {MAX_BYTES}")
            return
        with tempfile.TemporaryDirectory() as folder:
            upload = Path(folder, "upload")
            upload.write_bytes(self.rfile.read(int(length)))
            try:
                status, answer = 200, {"detections": detector(upload).to_records()}
            except DiffdetError as error:
                status, answer = 400, {"error": str(error).replace(str(upload), "the upload")}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
with Detector() as detector, ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()

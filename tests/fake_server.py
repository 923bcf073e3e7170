"""An OpenAI-style endpoint on the loopback address."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789"


@contextmanager
def serve(monkeypatch, answer, models=None):
    """`answer` maps a request to text, to {token: log-prob}, to both, or to an HTTP status.

    `models` is what the server lists. Yields the requests seen, less the greeting that tries the server out.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200 if models else 404, {"data": [{"id": name} for name in models or []]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not request["messages"][0]["content"].startswith("Which is larger?"):
                requests.append(request)
            result = answer(request)
            choice = {"message": {"role": "assistant", "content": result if isinstance(result, str) else ""}}
            if isinstance(result, str) and len(result) > 4 * request.get("max_tokens", 10**6):
                choice = {"message": {"content": result[: 4 * request["max_tokens"]]}, "finish_reason": "length"}
            if isinstance(result, tuple):
                choice["message"]["content"], result = result
            if isinstance(result, dict):
                tops = [{"token": token, "logprob": logprob} for token, logprob in result.items()]
                choice["logprobs"] = {"content": [tops[0] | {"top_logprobs": tops}]}
            failed = isinstance(result, int)
            body = (
                {"error": {"message": f"refused {self.headers['Authorization']}"}} if failed else {"choices": [choice]}
            )
            self.reply(result if failed else 200, body)

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield requests
        finally:
            server.shutdown()


def replies(request):
    text = request["messages"][0]["content"]
    return [text.split(f"<reply_{label}>\n")[1].split(f"\n</reply_{label}>")[0] for label in "AB"]


def likes_length(request):
    a, b = replies(request)
    return "A" if len(a) > len(b) else "B"

"""An OpenAI-compatible server on loopback, as strict about tool messages as the real one."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def says(text):
    return {"role": "assistant", "content": text}


def calls(name, /, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": "abc", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def is_well_formed(messages):
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            if not waiting or message["tool_call_id"] != waiting.pop(0):
                return False
        elif waiting:
            return False
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    return not waiting


@contextlib.contextmanager
def serving(respond, has_usage=True):
    """`respond(body)` gives a message, or (status, error). Yields `model@URL` and the requests."""
    requests, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                requests.append(body | {"authorization": self.headers["Authorization"]})
                reply = respond(body) if is_well_formed(body["messages"]) else (422, "bad order")
            if isinstance(reply, tuple):
                status, content = reply[0], {"error": {"message": reply[1]}}
            else:
                usage = {"prompt_tokens": 100, "completion_tokens": 10} if has_usage else None
                status, content = 200, {"choices": [{"message": reply}], "usage": usage}
            data = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"model@http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()

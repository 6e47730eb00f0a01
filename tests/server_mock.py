"""A tiny model behind the routes and replies of vLLM 0.36, SGLang 1.0 or llama.cpp's server, on localhost."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import tiny
import torch


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder, kind="vllm"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.kind, self.name = f"http://127.0.0.1:{self.server_port}", kind, folder
        self.model, self.lock, self.key = tiny.plain_model(folder), threading.Lock(), None
        self.bodies, self.busy, self.most_busy = [], set(), 0
        self.max_length, self.dev_mode, self.orders = 512, True, []
        self.asleep, self.stale_cache = set(), False
        self.fault = lambda: None
        """Called for each completion. It may return a status to answer with, or "drop"."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def obey(self, path, body):
        """The routes that change the server. Sleep drops the weights, and only SGLang clears its cache unasked."""
        route, _, query = path.partition("?")
        self.orders.append(route)
        match self.kind, route:
            case ("vllm", "/sleep") | ("sglang", "/release_memory_occupation"):
                self.asleep, self.model = {"weights", "kv_cache"}, None
            case ("vllm", "/wake_up") | ("sglang", "/resume_memory_occupation"):
                self.asleep -= set(parse_qs(query).get("tags", self.asleep))
            case "vllm", "/collective_rpc" if body["method"] == "reload_weights" and "weights" not in self.asleep:
                self.model, self.stale_cache = tiny.plain_model(body["kwargs"]["weights_path"]), True
            case "sglang", "/update_weights_from_disk" if "weights" not in self.asleep:
                self.model, self.name = tiny.plain_model(body["model_path"]), body["model_path"]
                return 200, {"success": True}
            case "vllm", "/reset_prefix_cache":
                self.stale_cache = False
                return 200, {"success": True}
            case _:
                return 404, {}
        return 200, None

    def refuses(self, body):
        length = len(body["prompt"]) + body["max_tokens"] + (self.kind == "sglang")
        too_many_stops = self.kind == "vllm" and len(body.get("stop", ())) > 4
        return 400 if self.asleep or self.stale_cache or length > self.max_length or too_many_stops else None

    @torch.no_grad()
    def complete(self, body):
        """A setting that the request leaves out comes from the server's own defaults, which here are harmful."""
        assert body["model"] == self.name and body["top_k"] == -1 and body["repetition_penalty"] == 1
        stops = [tiny.EOS] if self.kind == "llamacpp" else [tiny.EOS, *body.get("stop_token_ids", ())]
        generator, ids, logprobs = torch.Generator().manual_seed(body.get("seed", 0)), [], []
        new, past = body["prompt"], None
        while len(ids) < body["max_tokens"] and not (ids and ids[-1] in stops):
            output = self.model(torch.tensor([new]), past_key_values=past, use_cache=True)
            logits, past = output.logits[0, -1], output.past_key_values
            weights = (logits / body["temperature"]).softmax(-1) if body["temperature"] else logits == logits.max()
            ids += (new := torch.multinomial(weights.float(), 1, generator=generator).tolist())
            logprobs.append(logits.log_softmax(-1)[ids[-1]].item())
        if self.kind == "llamacpp":
            entries = [{"id": token, "logprob": value} for token, value in zip(ids, logprobs, strict=True)]
            reply = {"tokens": ids if body.get("return_tokens") else [], "truncated": False}
            return reply | ({"completion_probabilities": entries} if body.get("logprobs") else {})
        choice = {"index": 0, "text": "", "finish_reason": "stop" if ids[-1] in stops else "length"}
        choice["logprobs"] = {"token_logprobs": logprobs} if body.get("logprobs") else None
        choice["token_ids"] = ids if body.get("return_token_ids") and self.kind != "old" else None
        return {"choices": [choice | {"stop_reason" if self.kind == "vllm" else "matched_stop": None}]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        card = {"id": server.name, "owned_by": server.kind, "max_model_len": server.max_length}
        known = self.path == "/v1/models" or (self.path, server.kind, server.dev_mode) == ("/is_sleeping", "vllm", True)
        self.answer(200 if known else 404, {"data": [card]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != ("/completion" if server.kind == "llamacpp" else "/v1/completions"):
            return self.answer(*server.obey(self.path, body))
        server.busy.add(self)
        with server.lock:
            server.most_busy = max(server.most_busy, len(server.busy))
            server.bodies.append(body)
            fault = server.fault() or server.refuses(body)
            reply = {"error": "It is out of order."} if fault else server.complete(body)
        server.busy.remove(self)
        return None if fault == "drop" else self.answer(fault or 200, reply)

    def answer(self, status, reply):
        allowed = self.headers["Authorization"] == (self.server.key and f"Bearer {self.server.key}")
        self.send_response(status if allowed else 401)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass

"""Sends webhooks in order and at a limited rate for each customer, to a receiver that it starts on this machine.

    python examples/webhooks.py

The receiver refuses acme's second event once. Acme's later events wait for the retry, and globex's go on.
"""

import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import ProxyHandler, Request, build_opener

from treadle import App, Backoff, Ordered, Rate, current_job

app = App("memory://")  # with a SQLite, PostgreSQL or Redis URL, the limits hold across all workers
http = build_opener(ProxyHandler({}))  # the receiver is local, so ignore $http_proxy


@app.task(limits=[Ordered(per="customer"), Rate(2, 0.5, per="customer")], backoff=Backoff.exponential(1))
def send_webhook(customer: str, url: str, event: int) -> None:
    # A retry can repeat a delivery. The job's id lets the receiver tell.
    headers = {"Content-Type": "application/json", "Idempotency-Key": current_job().id}
    body = json.dumps({"customer": customer, "event": event}).encode()
    http.open(Request(url, body, headers), timeout=10).close()  # an error status raises, and so retries


class Receiver(BaseHTTPRequestHandler):
    """Stands in for the customers' servers."""

    has_refused = False
    began = time.monotonic()

    def do_POST(self) -> None:
        hook = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = 204
        if hook == {"customer": "acme", "event": 2} and not Receiver.has_refused:
            status, Receiver.has_refused = 503, True
        print(f"{time.monotonic() - self.began:5.2f} s  {hook['customer']:6}  event {hook['event']}  {status}")
        self.send_response(status)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def main() -> None:
    logging.getLogger("treadle").setLevel(logging.ERROR)  # the one retry is expected
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for event in range(1, 6):
            for customer in "acme", "globex":
                send_webhook.enqueue(customer, f"http://127.0.0.1:{server.server_port}/{customer}", event)
        app.worker().run(until_empty=True)
        server.shutdown()


if __name__ == "__main__":
    main()

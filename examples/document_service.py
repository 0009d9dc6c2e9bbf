"""Summarises many tenants' documents through one metered API, which it starts on this machine.

    python examples/document_service.py [--import-jobs 50000] [--documents 100]

One tenant imports its archive, while four others each send a document now and then. The run ends when those are done,
and prints how long they waited and what the API refused. $TREADLE_URL chooses the store.
"""

import argparse
import os
import random
import statistics
import threading
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from treadle import App, Concurrency, Fair, Job, Rate, Retry, current_job


class Plan(NamedTuple):
    """What a tenant pays for."""

    tokens: int  # a second
    weight: int  # its share of the connections, while others want them too


PLANS = {"free": Plan(2_000, 1), "team": Plan(10_000, 3), "enterprise": Plan(30_000, 8)}
TENANTS = {"acme": "enterprise", "globex": "team", "initech": "team", "hooli": "free", "umbrella": "free"}
IMPORTER = "acme"
CONNECTIONS = 8  # requests at once that the API allows, over all tenants

# Treadle counts a job when it is claimed, and the API counts its request a little later. A late request and a prompt
# one may thus share a second at the API, so each budget is spread over a second and this margin.
MARGIN = 0.25

app = App(os.environ.get("TREADLE_URL", "memory://"), namespace="document_service")
app.queue("default", limits=[Fair(per="tenant", name="share")])
http = build_opener(ProxyHandler({}))  # the API is local, so ignore $http_proxy


@app.task(
    limits=[
        Concurrency(CONNECTIONS, name="connections"),
        Rate(PLANS["free"].tokens, 1 + MARGIN, per="tenant", cost="tokens", name="tokens"),
    ]
)
def summarise(tenant: str, tokens: int, api: str) -> None:
    headers = {"Tenant": tenant, "Tokens": str(tokens), "Job": current_job().id}
    try:
        http.open(Request(api, b"", headers), timeout=10).close()
    except HTTPError as error:
        if error.code == 429:  # hold all of this tenant's jobs, and no other tenant's
            raise Retry(float(error.headers["Retry-After"]), spend=False, pause="tokens") from error
        raise


def change_plan(tenant: str, plan: Plan) -> None:
    """What a billing webhook would call. It needs no deploy, and outlives them."""
    app.limit("tokens").set(plan.tokens, key=tenant)
    app.limit("share").set(plan.weight, key=tenant)


class Accepted(NamedTuple):
    """A request that the API served."""

    at: float
    tokens: int
    job: str


class Meter:
    """The API's own count of each tenant's tokens in the last second, and of the open requests."""

    def __init__(self) -> None:
        self.accepted: defaultdict[str, list[Accepted]] = defaultdict(list)
        self.most_tokens: Counter[str] = Counter()  # in any one second
        self.refused = 0
        self._open = 0
        self._lock = threading.Lock()

    def admit(self, tenant: str, tokens: int, job: str) -> bool:
        """Counts a request, unless it would pass a limit."""
        with self._lock:
            now = time.time()
            used = tokens + sum(each.tokens for each in self.accepted[tenant][-1000:] if each.at > now - 1)
            if used > PLANS[TENANTS[tenant]].tokens or self._open == CONNECTIONS:
                self.refused += 1
                return False
            self.accepted[tenant].append(Accepted(now, tokens, job))
            self.most_tokens[tenant] = max(self.most_tokens[tenant], used)
            self._open += 1
            return True

    def release(self) -> None:
        """Ends a request that was admitted."""
        with self._lock:
            self._open -= 1


meter = Meter()


class Api(BaseHTTPRequestHandler):
    """Stands in for the metered API."""

    def do_POST(self) -> None:
        if meter.admit(self.headers["Tenant"], int(self.headers["Tokens"]), self.headers["Job"]):
            time.sleep(0.03)
            meter.release()
            self.send_response(204)
        else:
            self.send_response(429)
            self.send_header("Retry-After", "1")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    """Has room for all the connections that may arrive together."""

    request_queue_size = 4 * CONNECTIONS


def send_documents(count: int, api: str) -> dict[str, datetime]:
    """Has the other tenants send documents in turn, and waits for them. Returns when each was stored, by job id."""
    others = [tenant for tenant in TENANTS if tenant != IMPORTER]
    sent: list[tuple[Job[None], datetime]] = []
    for number in range(count):
        time.sleep(0.1)
        sent.append((summarise.enqueue(others[number % len(others)], random.randint(50, 350), api), datetime.now(UTC)))
    for job, _ in sent:
        job.result(timeout=60)
    return {job.id: stored for job, stored in sent}


def report(import_jobs: int, sent: dict[str, datetime]) -> None:
    """Prints what the API's meter and the jobs' own times show."""
    done = {info.id: info for info in app.jobs.filter(state="completed")}
    starts = {id: info.started_at for id, info in done.items() if info.started_at}
    imported = [starts[each.job] for each in meter.accepted[IMPORTER] if each.job in starts]
    print(f"{IMPORTER} imported {len(imported):,} of {import_jobs:,} documents, while others sent {len(sent)}.\n")
    print("Tenant    Plan        Documents  Most tokens in a second  Budget")
    for tenant, plan in TENANTS.items():
        served, most = len(meter.accepted[tenant]), meter.most_tokens[tenant]
        print(f"{tenant:9} {plan:11} {served:9,}  {most:23,}  {PLANS[plan].tokens:6,}")
    waits = [(starts[id] - done[id].enqueued_at).total_seconds() for id in sent]
    passed = max(sum(stored < start < starts[id] for start in imported) for id, stored in sent.items())
    requests = [each for accepted in meter.accepted.values() for each in accepted if each.job in starts]
    lags = [each.at - starts[each.job].timestamp() for each in requests]
    print(f"\nThe others' wait to start: median {statistics.median(waits):.3f} s, longest {max(waits):.3f} s.")
    print(f"Most import jobs that started while one of them waited: {passed}.")
    late = sum(lag > MARGIN for lag in lags)
    print(f"From a start to its request: longest {max(lags):.3f} s. Later than the {MARGIN} s margin: {late}.")
    print(f"Refused with 429: {meter.refused}.")


def main() -> None:
    parser = argparse.ArgumentParser(description="A document service on a metered API.")
    parser.add_argument("--import-jobs", type=int, default=50_000, help="how many documents one tenant imports")
    parser.add_argument("--documents", type=int, default=100, help="how many the others send, ten a second")
    options = parser.parse_args()
    if min(options.import_jobs, options.documents) < 1:
        parser.error("each number must be at least 1")
    app.jobs.filter(task="summarise").remove()  # an earlier run's
    for tenant, plan in TENANTS.items():
        change_plan(tenant, PLANS[plan])
    with Server(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        api = f"http://127.0.0.1:{server.server_port}/"
        app.enqueue_many(summarise.prepare(IMPORTER, random.randint(50, 350), api) for _ in range(options.import_jobs))
        with app.worker(concurrency=2 * CONNECTIONS):
            sent = send_documents(options.documents, api)
        server.shutdown()
    report(options.import_jobs, sent)
    app.close()


if __name__ == "__main__":
    main()

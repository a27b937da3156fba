"""The throughput of `gpullm serve` under concurrent streams, over that of `generate_batch` on the same work.

    python -m bench.server_load MODEL [--device cuda] [--threads 8] [--clients 32]

The two take turns on one loaded model, round by round. Every fourth client leaves in the middle of its stream, and in
the batch that request is only as long as what the client read. The clients run in a process of their own, and do little
but read, since they share this machine.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import Any

Order = tuple[dict[str, Any], int | None]  # a request's body, and after how many tokens its client leaves


async def client(port: int, body: dict[str, Any], leaves_after: int | None) -> int:
    """The response's status. A stream that ends in an error counts as a 500."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body).encode()
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
    )
    status, events = int((await reader.readline()).split()[1]), 0
    while status == 200 and events != leaves_after:
        event = await reader.readuntil(b"\n\n")
        if b'data: {"error"' in event:
            status = 500
        elif event.endswith(b"data: [DONE]\n\n"):
            break
        events += 1
    writer.close()
    return status


def crowd(port: int, orders: list[Order]) -> tuple[float, list[int]]:
    async def together() -> tuple[float, list[int]]:
        start = time.perf_counter()
        statuses = await asyncio.gather(*(client(port, *order) for order in orders))
        return time.perf_counter() - start, statuses

    return asyncio.run(together())


def main() -> None:
    # Here, so that the clients' process does not import them.
    from gpullm import LLM, SamplingParams
    from gpullm.server import Access, Service, listen, web_server

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=32, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=128, help="to generate for a client that stays")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        LLM(options.model, device=options.device, threads=options.threads) as llm,
        listen(access := Access(), 0) as listener,
    ):
        text, numbers = llm.tokenizer.encode(topics["types"]), range(options.clients)
        prompts = [text[number : number + options.prompt] for number in numbers]
        leaving = [
            max(1, options.tokens * number // options.clients) if number % 4 == 3 else None for number in numbers
        ]
        fields: list[Any] = [{"seed": number, "ignore_eos": True, "cache_prompt": False} for number in numbers]
        batch = [SamplingParams(max_tokens=leaving[at] or options.tokens, **fields[at]) for at in numbers]
        streamed = {"max_tokens": options.tokens, "stream": True}
        orders = [({"prompt": prompts[at], **streamed, **fields[at]}, leaving[at]) for at in numbers]
        tokens = sum(count or options.tokens for count in leaving)

        server, ratios, statuses = web_server(Service(llm, ["model"]), access), [], Counter[int]()
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            for number in range(options.rounds + 1):  # the first compiles, and is not counted
                start = time.perf_counter()
                llm.generate_batch(prompts, batch)
                direct = time.perf_counter() - start
                served, answers = clients.submit(crowd, listener.getsockname()[1], orders).result()
                statuses.update(answers)
                if number:
                    ratios.append(direct / served)
                    print(f"generate_batch {tokens / direct:.0f} tokens/s, server {tokens / served:.0f}", flush=True)
        finally:
            server.should_exit = True
            thread.join()
    print(f"Ratio: {statistics.median(ratios):.3f} (from {min(ratios):.3f} to {max(ratios):.3f})")
    print(f"Statuses: {dict(statuses)}")
    if statuses.keys() != {200}:
        raise SystemExit(1)


if __name__ == "__main__":
    main()

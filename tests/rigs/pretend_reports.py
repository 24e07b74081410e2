"""What the plugin would report of a small healthy engine. Both stand-in engines start from these."""

MIB = 1 << 20
DEVICE = "Simulated GPU"
LIMITS = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "max_logprobs": 2, "vocab_size": 1000}
ALLOCATOR = dict.fromkeys(("device_allocs", "device_frees", "large_segments", "retries", "ooms"), 0) | {
    "reserved_bytes": 1000 * MIB,
    "allocated_bytes": 900 * MIB,
    "allocated_peak_bytes": 950 * MIB,
    "device_used_bytes": 2000 * MIB,
    "device_total_bytes": 8000 * MIB,
}
ARENA = {"size_bytes": 110 * MIB, "peak_bytes": 100 * MIB, "wanted_bytes": 110 * MIB}


def settings(port, ranks=1):
    return {
        "version": "1",
        "host": "",
        "port": port,
        "api_key": "",
        "tasks": ["generate"],
        **dict.fromkeys(("tls", "tools", "token_id_requests"), False),
        "tokenizer": True,
        "servers": 1,
        "engines": 1,
        "ranks": ranks,
        "world_size": ranks,
        "limits": LIMITS,
    }


def worker(rank=0):
    return {
        "engine": 0,
        "rank": rank,
        "device": f"cuda:{rank}",
        "device_name": DEVICE,
        "graphs": "Captured",
        "limits": LIMITS,
        **dict.fromkeys(("steps", "largest_batch", "batch_since_mark", "flushes", "compiles", "arenas"), 0),
        "token_id_kernels": False,
        "engine_peak_bytes": 100 * MIB,
        "room_bytes": 1000 * MIB,
        "recent_compiles": [],
        "arena": None,
        "crash": "",
        "sample": {"host_rss_bytes": 500 * MIB, "allocator": dict(ALLOCATOR)},
    }


def rows_of(body):
    prompt = body.get("prompt")
    return len(prompt) if isinstance(prompt, list) and isinstance(prompt[0], list) else body.get("n", 1)

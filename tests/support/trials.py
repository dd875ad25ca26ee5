"""Runs seeded trials, and counts the right and the wrong ones by kind."""

import contextlib
import io
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor


def parse(parser):
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=3)
    parser.add_argument("--logs", action="store_true", help="show the ranks' output")
    return parser.parse_args()


def run(trial, options):
    """`trial(seed)` returns its kind, and whether it was right. Returns an exit code."""
    seeds = range(options.first_seed, options.first_seed + options.trials)
    output = sys.stdout if options.logs else io.StringIO()
    with ThreadPoolExecutor(options.at_once) as pool, contextlib.redirect_stdout(output):
        results = Counter(pool.map(trial, seeds))
    for kind in sorted({kind for kind, _ in results}):
        print(f"{kind:48} {results[kind, True]:3} right {results[kind, False]:3} wrong")
    return any(not right for _, right in results)

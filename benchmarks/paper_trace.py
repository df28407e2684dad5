"""Prints the made-up trace of docs/scaling.md: so many requests for a million models of 100 MB."""

import random
import sys

MODELS = 1_000_000

if __name__ == "__main__":
    weights = [1 / rank for rank in range(1, MODELS + 1)]
    print("time,model,bytes")
    for time, model in enumerate(
        random.Random(1).choices(range(MODELS), weights, k=int(sys.argv[1]))
    ):
        print(f"{time},m{model},100000000")

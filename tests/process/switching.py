"""Runs ops in eight threads while a ninth switches the override. Arguments: the device, and the seconds to run."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch

import torch_native
from torch_native.dispatch.cards import forget_plans


def work(seed, device, deadline):
    rounds = 0
    while time.monotonic() < deadline:
        rounds += 1
        values = [float(seed + at) for at in range(8 + rounds % 5 * 8)]
        x = torch.tensor(values, device=device)
        assert x.sum().item() == torch_native.sum(x).item() == sum(values)
        assert torch.cat([x, x]).tolist() == values * 2
        assert torch.amax(x, 0, out=x.new_empty(0)).item() == values[-1]
        assert abs(x.norm(3).item() ** 3 / sum(value**3 for value in values) - 1) < 1e-4  # declined
    return rounds


def switch(deadline):
    switches = served = 0
    while time.monotonic() < deadline:
        with torch_native.enabled(), torch_native.enabled("all", exclude="cat") if switches % 2 else nullcontext():
            time.sleep(0.001)
        switches += 1
        served += torch_native.report(reset=True).served.total()
        if switches % 64 == 0:
            forget_plans()
    return switches, served


if __name__ == "__main__":
    device, seconds = sys.argv[1], float(sys.argv[2])
    with torch_native.interpret() if device == "cpu" else nullcontext():
        with torch_native.enabled():
            work(0, device, time.monotonic() + 1)  # compiles
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(8) as pool:
            rounds = pool.map(work, range(8), [device] * 8, [deadline] * 8)
            switches, served = switch(deadline)
            print(f"{sum(rounds)} rounds, {switches} switches, {served} served")

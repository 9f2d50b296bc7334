"""Runs a function in a forked child."""

import multiprocessing

FORK = multiprocessing.get_context("fork")


def start(target):
    process = FORK.Process(target=target, daemon=True)  # a stuck one must not hold up pytest's exit
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(processes)

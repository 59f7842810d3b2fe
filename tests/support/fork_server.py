"""Servers that import the libraries once and fork on request. The imports are most of what a rank costs."""

import gc
import multiprocessing
import os
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import numpy as np
import torch

# What every rank imports, and what only some do. A module that is not installed is passed over.
TORCH = ("torch._dynamo", "shardtrain.training.lifecycle", "pytest")
ENGINES = (
    *TORCH,
    "deepspeed",
    "torch._inductor.compile_fx",  # which ZeRO's optimizer imports as it starts
    "transformers.generation.utils",
    "transformers.processing_utils",
    "peft",
    "tests.support.warmed",
)

ROOT = Path(__file__).parents[2]
_BEFORE_ANY_TEST = os.environ | {"PYTHONPATH": str(ROOT), "DS_ACCELERATOR": "cpu"}
_PRETEND_DEVICE = ("PRETEND_CUDA_LIBRARY", "PRETEND_CUDA_BYTES", "CUDA_VISIBLE_DEVICES", "PYTHONPATH")


def fork(function, arguments, preload, env):
    """Returns a started process that has the modules of `preload`, and the pretend device if `env` asks."""
    device = {name: env[name] for name in _PRETEND_DEVICE} if "PRETEND_CUDA_LIBRARY" in env else {}
    # Forks share their server's hash seed. With one server, ranks that each walk a set would agree by luck.
    is_twin = preload == ENGINES and not device and env.get("RANK") == "1"
    server = _server(preload, is_twin, **device)
    process = multiprocessing.get_context("forkserver").Process(target=function, args=arguments)
    # multiprocessing expects a single server.
    with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        process.start()
    return process


def begin_afresh(env, cwd, streams):
    """In a fork: take on what a new interpreter would have, such as `streams={1: descriptor}`."""
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for number, descriptor in streams.items():
        os.dup2(descriptor, number)
    torch.seed()  # or every rank would draw the same numbers by luck
    np.random.seed()
    multiprocessing.set_start_method(None, force=True)  # for data workers
    gc.freeze()  # a collection would touch, and so copy, every page of the server's


@cache
def _server(preload, is_twin, **device):
    if device:
        # The device reports only if it starts with a log. Each process then writes to its own.
        log = Path(_BEFORE_ANY_TEST["XDG_CACHE_HOME"], "events")
        device |= {"DS_ACCELERATOR": "cuda", "PRETEND_CUDA_LOG": str(log)}
    server = forkserver.ForkServer()
    server.set_forkserver_preload(list(preload))
    with mock.patch.dict(os.environ, _BEFORE_ANY_TEST | device, clear=True):
        server.ensure_running()
    return server

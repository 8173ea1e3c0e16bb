"""Starts a private Ray on this machine, which talks to nothing but the loopback address."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import ray

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
    "RAY_worker_niceness": "0",  # by default, actors starve on a machine that is busy
}


@contextmanager
def local_ray(num_cpus: int) -> Iterator[None]:
    """Run a private Ray during the block. On a real cluster, call `ray.init()` in place of this."""
    try:
        with (
            mock.patch.dict(os.environ, ENVIRONMENT),
            # This process read the variable when it imported Ray. Left on, it makes Ray replace
            # 127.0.0.1 with the machine's outward address.
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            # Even with the dashboard and usage stats off, this server asks the metadata addresses
            # of three clouds where it runs. Ray has no switch for it, and actors do not need it.
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            ray.init(
                address="local",  # never an existing cluster, whatever RAY_ADDRESS says
                _node_ip_address="127.0.0.1",
                include_dashboard=False,
                num_cpus=num_cpus,
                num_gpus=0,
                resources={"TPU": 0},  # a TPU that Ray finds is looked up in the cloud's metadata
                object_store_memory=100 * 2**20,
            )
        yield
    finally:
        ray.shutdown()

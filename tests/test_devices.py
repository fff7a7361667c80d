import os
import socket
import subprocess
import sys

import device_job
import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.fixture(scope="module")
def one_device():
    return device_job.results()


def run(jobs, devices):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    processes = [subprocess.Popen([sys.executable, device_job.__file__, *job], env=environment) for job in jobs]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0] * len(jobs)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [dict(np.load(job[0])) for job in jobs]


def test_four_devices_give_the_one_device_result(one_device, tmp_path):
    (got,) = run([[tmp_path / "four.npz"]], devices=4)
    assert got["devices"] == 4
    for name, want in one_device.items():
        assert_allclose(got[name], want, atol=1e-9)


def test_two_processes_give_the_one_device_result(one_device, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    for got in run([[tmp_path / f"{i}.npz", coordinator, str(i)] for i in range(2)], devices=1):
        assert got["devices"] == 2
        for name, want in one_device.items():
            assert_allclose(got[name], want, atol=1e-9)

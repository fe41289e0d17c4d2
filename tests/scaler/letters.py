"""Snapshots of a model's replicas, spelt with a letter for each pod."""

from octavo_scaler.plan import Model, Pod, Workload


def workload(name, pods, replicas, observed=True, partition=0):
    """The letters are for Ready, Loading and Terminating, in lower case if outdated. A dot is a missing pod."""
    made = {
        i: Pod(f"{name}-{i}", "uid", ready=state in "RrTt", outdated=state.islower(), terminating=state in "Tt")
        for i, state in enumerate(pods)
        if state != "."
    }
    return Workload(name, replicas, observed, made, partition)


def model(engines, workers, size=1, replicas=None, partition=0):
    count = len(engines) if replicas is None else replicas
    return Model(
        workload("engine", engines, count, partition=partition), workload("worker", workers, len(workers)), size
    )

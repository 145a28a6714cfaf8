"""A job's stages, for the tests that look at one of them."""

from slotgraph.jobs.profile import profile_of
from slotgraph.jobs.resolve import resolve
from slotgraph.jobs.settings.schema import Settings
from slotgraph.jobs.tasks.choice import task_of


def checked(job):
    settings = Settings.of(job)
    return settings, task_of(settings)


def profiled(job):
    return profile_of(*checked(job))


def planned(job):
    settings, task = checked(job)
    profile = profile_of(settings, task)
    return resolve(settings, task, profile), task, profile

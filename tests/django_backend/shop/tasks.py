"""Tasks for the tests."""

import asyncio
import os
import signal
import time
from pathlib import Path

from asgiref.sync import sync_to_async
from django.db import connection
from django.tasks import task

from wakeq import Defer, Retry


@task
def echo(*args, **kwargs):
    return args, kwargs


@task
def divide(a, b):
    return a / b


@task
def unstorable():
    return object()


@task
def leave():
    raise SystemExit(3)


@task
async def vendor():
    await asyncio.sleep(0)
    return await sync_to_async(lambda: connection.vendor)()


@task(takes_context=True)
def about_itself(context):
    own = context.task_result
    stored = about_itself.get_result(own.id)
    return own.id, context.attempt, own.status, stored.status


@task(takes_context=True)
def puts_itself_back(context):
    if context.attempt < 3:
        raise Retry("not yet") if context.attempt == 1 else Defer(1)
    return context.attempt


@task(takes_context=True)
def dies_once(context):
    if context.attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return context.attempt


@task
def waits_for(path):
    while not Path(path).exists():
        time.sleep(0.01)
    Path(path).unlink()


@task(backend="inline")
def declared_elsewhere():
    return "ran"


def plain_function(path):
    Path(path).touch()

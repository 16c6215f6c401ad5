"""Sets Prefect up for a command, before it is imported."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from sft_core import progress
from sft_core.errors import SftError, first_line


@contextlib.contextmanager
def prefect_server(needs_real_one: bool = False, quiet: bool = True) -> Iterator[None]:
    """The server in PREFECT_API_URL, or else Prefect's temporary one, with its telemetry off."""
    if quiet:  # The logs still reach the server. The terminal has bars and one message for an error.
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")
    from prefect import get_client, settings
    from prefect.settings import get_current_settings, temporary_settings

    url = get_current_settings().api.url
    if url:
        with get_client(sync_client=True) as client:
            problem = client.api_healthcheck()
        if problem:
            raise SftError(
                f"No Prefect server answers at {url}: {first_line(problem)}. Start it or mend PREFECT_API_URL."
                + " Or use --direct." * (not needs_real_one)
            )
        yield
    elif needs_real_one:
        raise SftError(
            "Schedules need a Prefect server. Run `prefect server start`, "
            "and set PREFECT_API_URL=http://127.0.0.1:4200/api."
        )
    else:
        progress.report(progress.Event("start", message="Starting a temporary Prefect server. --direct needs none."))
        # One run needs neither block types nor automations, which cost the server seconds of CPU.
        lean: dict[Any, bool] = {
            settings.PREFECT_SERVER_EPHEMERAL_ENABLED: True,
            settings.PREFECT_API_BLOCKS_REGISTER_ON_START: False,
            settings.PREFECT_API_SERVICES_TRIGGERS_ENABLED: False,
        }
        with temporary_settings(lean), get_client(sync_client=True) as client:
            url = str(client.api_url).rstrip("/")
        # So that Dask workers use it too, and start none of their own.
        with temporary_settings({settings.PREFECT_API_URL: url}):
            yield

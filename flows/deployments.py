"""Turns a recipe into two deployments: a scheduled build, and training that each new version starts."""

import contextlib
import os
from typing import Any

from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from sft_core.config.recipe import Recipe
from sft_core.errors import SftError, first_line
from sft_core.flows import prepare_flow, train_flow
from sft_core.store.remote import absolute
from sft_core.tasks.events import PUBLISHED_EVENT, dataset_resource


def make_deployments(
    recipe: Recipe, name: str, cron: str, timezone: str, dask: str | None, pools: tuple[str, str] | None = None
) -> list[RunnerDeployment]:
    try:
        schedule = Cron(cron, timezone=timezone)
        shared: dict[str, Any] = {"name": name, "entrypoint_type": EntrypointType.MODULE_PATH}
        values = _anchored(recipe)
        training = values.pop("train", None)
        prepare = RunnerDeployment.from_flow(
            prepare_flow,
            schedule=schedule,
            parameters={"recipe": values, "dask": dask},
            # A run that is due while one is going would only find the same input, so it is skipped.
            concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
            work_pool_name=pools and pools[0],
            **shared,
        )
    except ValueError as error:
        raise SftError(
            f'Cannot schedule "{name}" at "{cron}" in {timezone}: {first_line(error)}. Give a name without / % & < >, '
            'five cron fields such as "0 2 * * *", and a time zone such as Europe/Paris.'
        ) from None
    trigger = DeploymentEventTrigger(
        name=f"Train on each new version of {name}",
        expect={PUBLISHED_EVENT},
        match=dataset_resource(recipe.out),
        parameters={"version": "{{ event.payload.version }}"},
    )
    train = RunnerDeployment.from_flow(
        train_flow,
        parameters={"dataset": values["out"], "folder_per_version": True}
        | ({"training": training} if training else {}),
        triggers=[trigger] if training else [],
        work_pool_name=pools and pools[1],
        **shared,
    )
    return [prepare, train]


def register(deployments: list[RunnerDeployment]) -> None:
    """A work pool that does not exist yet is made, of the process type. Job variables are kept."""
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client:
        for deployment in deployments:
            pool = WorkPoolCreate(name=str(deployment.work_pool_name), type="process", base_job_template=template)
            with contextlib.suppress(ObjectAlreadyExists):
                client.create_work_pool(pool)
            with contextlib.suppress(ObjectNotFound):
                earlier = client.read_deployment_by_name(f"{deployment.flow_name}/{deployment.name}")
                deployment.job_variables = earlier.job_variables or {}
            deployment.apply()


def _anchored(recipe: Recipe) -> dict[str, Any]:
    """The recipe with absolute paths, since a deployed run starts in a folder of its own."""

    def anchor(values: dict[str, Any], paths: tuple[str, ...], names: tuple[str, ...] = ()) -> None:
        for key, value in values.items():
            if isinstance(value, str) and (key in paths or (key in names and os.path.exists(absolute(value)))):
                values[key] = absolute(value)

    values: dict[str, Any] = recipe.model_dump(mode="json", exclude_defaults=True) | {
        "recipe_format": recipe.recipe_format
    }
    anchor(values, ("out",), ("tokenizer", "template") if "." in str(recipe.template) else ("tokenizer",))
    anchor(values.get("train", {}), ("out",), ("model", "teacher"))
    if "exclude" in values:
        values["exclude"] = list(map(absolute, values["exclude"]))
    sources = [*values["sources"], *values.get("decontaminate", ())]
    for source in sources:
        anchor(source, ("path", "trg_path"))
    functions = [(settings, "transform") for settings in (values, *sources)]
    for settings, key in (*functions, (values.get("train", {}), "promote_on")):
        file, _, function = settings.get(key, "").rpartition(":")
        if file.endswith(".py"):
            settings[key] = f"{absolute(file)}:{function}"
    return values

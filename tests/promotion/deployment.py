"""A deployment with real versions, and stand-ins for training and scoring: a model's weights are its loss, as text."""

import json
import time
from dataclasses import dataclass, field

from sft_core import SftError, Training
from sft_core.data.results import Comparison, Evaluation
from sft_core.promotion.decide import decide, left_unjudged
from sft_core.promotion.tags import tag_version, update_tags
from sft_core.store import versions
from sft_core.store.current import read_decision, write_decision
from sft_core.store.lease import lease
from sft_core.store.manifest import list_tags, read_manifest
from sft_core.store.storage import Store

BASE, BASE_LOSS, NOISE = "some/base", 5.0, 0.1
FILES = ("config.json", "tokenizer.json", "metrics.jsonl", "adapter/adapter_config.json")
CHECKPOINT = ("checkpoints/step-00000002/0-0.bin", "checkpoints/step-00000002/checkpoint.json")


class Killed(BaseException):
    pass


@dataclass
class Deployment:
    built: list[Store]
    """Datasets of one version each, from which `publish` copies."""
    dataset: Store
    out: Store
    groups: int = 50
    compared: list[dict] = field(default_factory=list)
    while_comparing: list = field(default_factory=list)
    """Each is called once, in a comparison of its own."""

    def publish(self, number):
        manifest = read_manifest(self.built[number])
        for file in manifest.files():
            self.dataset.write(file.path, self.built[number].read(file.path))
        return versions.publish(self.dataset, manifest, time.time(), lambda _: True).version

    def train(self, version, loss, base=BASE):
        for name in (*CHECKPOINT, *FILES):
            self.out.write(f"{version}/{name}", b"{}")
        self.out.write(f"{version}/model.safetensors", str(loss).encode())
        record = {"format": 1, "dataset": self.dataset.root, "dataset_version": version, "val_loss": str(loss)}
        self.out.write(f"{version}/training.json", json.dumps(record | {"settings": {"model": base}}).encode())
        return version

    def run(self, version, loss=None, **settings):
        """The steps of `train_flow`. With no `loss`, the model is there already."""
        url, training = self.dataset.root, Training(**{"model": BASE, "out": self.out.root} | settings)
        with lease(self.out, "train", version):
            tag_version(self.out, version, [url])
            if (earlier := left_unjudged(self.out, url)) and earlier != version:
                self._announce(decide(url, earlier, training))
            if loss is not None:
                self.train(version, loss)
            decision = decide(url, version, training)
            self._announce(decision)
        update_tags(self.out, url)
        return decision

    def night(self, number, loss, **settings):
        return self.run(self.publish(number), loss, **settings)

    def evaluate(self, url, *, model, against, version, metric, **options):
        self.compared.append({"url": url, "model": model, "against": against, "version": version, **options})
        if self.while_comparing:
            self.while_comparing.pop(0)()
        read_manifest(Store(url), version)
        score, other = _loss_of(model), _loss_of(against)
        low, high = score - other - NOISE, score - other + NOISE
        comparison = Comparison(
            score=score,
            against=other,
            difference=score - other,
            low=low,
            high=high,
            verdict="better" if high < 0 else "worse" if low > 0 else "unclear",
            detectable=NOISE,
            groups=self.groups,
        )
        found = {metric[0].rpartition(":")[2]: comparison} if self.groups else {}
        return Evaluation(dataset_version=version, model=model, sources={}, generations=[], comparison=found)

    @property
    def current(self):
        """Read as a server's script would."""
        return json.loads(self.out.read("current.json"))

    @property
    def tagged(self):
        return sorted(list_tags(self.dataset).values())

    @property
    def whole(self):
        return {name.partition("/")[0] for name in self.out.list("") if name.endswith("/training.json")}

    def _announce(self, decision):
        if decision and not read_decision(self.out, decision.version).announced:
            write_decision(self.out, decision.model_copy(update={"announced": True}))


def _loss_of(model):
    if model.startswith("some/"):
        return BASE_LOSS
    if (weights := Store(model).read_if_present("model.safetensors")) is None:
        raise SftError(f'Cannot load the model "{model}".')
    return float(weights)

"""The agent's configuration file, and the edits that are in it."""

import yaml

from tests.soak.host import write

# The agent's own waits are short here, so that checks finish quickly.
_ALWAYS = {
    "health": {"quietSeconds": 1},
    "metrics": {"intervalSeconds": 1, "timeoutSeconds": 3},
    "monitors": {"enabled": False},
}


class ConfigFile:
    """Each revision names a new feature file, whose appearance shows that the agent has applied it."""

    def __init__(self, directory):
        self.path = directory / "config.yaml"
        self._revision = 0
        self._edits = []
        self._spoilt = False
        self._write()

    @property
    def feature_file(self):
        return self.path.with_name(f"features-{self._revision}")

    def add(self, edit):
        self._edits.append(edit)
        self._write()

    def remove(self, edit):
        self._edits.remove(edit)
        self._write()

    def spoil(self, content):
        """Overwrites the file in place, as `generator > config.yaml` does. Edits wait until `restore`."""
        self._spoilt = True
        self.path.write_bytes(content)

    def restore(self):
        self._spoilt = False
        self._write()

    def _write(self):
        if self._spoilt:
            return
        self._revision += 1
        vendors = {}
        for edit in self._edits:
            edit.change(vendors.setdefault(edit.vendor.name, {}))
        labels = {"graceSeconds": 1, "featureFile": str(self.feature_file)}
        write(self.path, yaml.safe_dump({**_ALWAYS, "labels": labels, "vendors": vendors}))

"""How the nodes of a test network behave for the next job. With no file, all are honest.

`homes` holds what differs for single nodes, by the name of their home.
"""

import json
from pathlib import Path


def set_conduct(network_folder, **conduct):
    (Path(network_folder) / "conduct.json").write_text(json.dumps(conduct))


def conduct_of(home):
    path = Path(home).parent / "conduct.json"
    conduct = json.loads(path.read_text()) if path.exists() else {}
    return conduct | conduct.get("homes", {}).get(Path(home).name, {})


def home_of(role):
    return role._blob_store._root.parent

"""Clears what a kill leaves in a home, before the node starts to work in it."""

import logging
import shutil

from node.common.files import remove_temporary_files
from node.jobs.folder import JobFolder
from node.jobs.store import JobStore
from node.store.database import Database
from node.store.home import Home

logger = logging.getLogger(__name__)


def clean_home(home: Home, database: Database) -> None:
    try:
        for folder in (home.blobs, home.jobs):
            remove_temporary_files(folder)
        known = {job.id for job in JobStore(database).all()}
        for folder in home.jobs.glob("[0-9a-f]" * 8):
            # With anything more in it, it is a job of a database that has been lost.
            if folder.name not in known and JobFolder(home, folder.name).holds_only_a_quote():
                shutil.rmtree(folder)
    except OSError as error:
        logger.warning("Cannot clear %s: %s.", error.filename, error.strerror)

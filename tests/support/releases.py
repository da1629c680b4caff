"""Restoring a server's folder that `service_folder.py` froze."""

import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing

from support import STORED
from support.postgres import find_postgres


def restore(name, folder, url=None):
    """Fill `folder` and its database, and return what the server that stored them answered."""
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    dump = (folder / "jobs.sql").read_text()
    if url is None:
        with closing(sqlite3.connect(folder / "jobs.sqlite")) as database:
            database.executescript(dump)
    else:
        dump = re.sub(r"(?m)^\\(un)?restrict .*", "", dump)  # Not every psql has these commands.
        command = [find_postgres() / "psql", "--no-psqlrc", "--quiet", "-vON_ERROR_STOP=1", url]
        subprocess.run(command, input=dump, text=True, check=True, stdout=subprocess.DEVNULL)
    return json.loads((folder / "answers.json").read_text())


def warned_job(answers, state):
    """The id of the job whose `t_max` warning came in step 1, and was over in step 5.

    One such job has succeeded, and one was cancelled after step 2.
    """
    twins = (job for job in answers["jobs"] if job["config"]["name"] == "warned")
    (job,) = (job for job in twins if job["state"] == state)
    return job["id"]

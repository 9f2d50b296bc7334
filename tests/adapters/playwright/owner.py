"""An owner that loads a page under a lease, and then kills or freezes itself.

Its page begins to post a moment later. Run as `owner.py API JOURNAL SITE SIGNAL`.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress

from recovery_evidence.recording import SqliteJournal
from tests.support import wait_until
from tests.support.browsers import Driver, forwarding, loopback_client
from tests.support.loopback import stay_on_loopback

POST_LATER = """() => {
    window.tries = 0;
    const post = body => fetch('/order', {method: 'POST', body}).catch(() => tries++);
    setTimeout(() => setInterval(() => post(Math.random()), 100), 500);
}"""


def main(api, path, url, signal_name):
    stay_on_loopback()
    with Driver(api) as driver, loopback_client(verify=False) as client:
        watcher = driver.watch(through=forwarding(client))
        # Playwright closes its browser when its pipe to the owner closes. This fork holds it open.
        if (keeper := os.fork()) == 0:
            time.sleep(120)
            os._exit(0)
        operation = SqliteJournal(path).operation("order")
        with suppress(OSError), driver.attempt(operation, watcher, lease=0.01) as attempt:
            page = driver.visit(watcher.context(attempt), url)
            relay = watcher._sessions[attempt]._relay.context_options["proxy"]["server"]
            facts = {"keeper": keeper, "relay": relay, "browser": driver.pids("browser")[0]}
            print(json.dumps(facts), flush=True)
            driver.do(page.evaluate(POST_LATER))
            os.kill(os.getpid(), signal.Signals[signal_name])
            wait_until(lambda: driver.do(page.evaluate("tries")) >= 2, 60)
            raise OSError
        os.kill(keeper, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])

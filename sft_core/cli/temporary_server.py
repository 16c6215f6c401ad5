"""A Prefect server for one command: a script that prints its URL when it is ready.

Prefect's own temporary server is the same app on the same database. But it makes its client import the app too, blocks
that client while it starts, and outlives one that is killed.
"""

import gc
import os
import socket
import sys
import threading

_LEAN = {
    # One run needs no UI, block types or automations.
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    # Nobody watches it, so it saves task runs and events every few seconds and at its end, and not one by one.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
}


def main() -> None:
    gc.disable()  # Starting makes millions of objects and no garbage. Scanning them would take a third of the time.
    os.environ.update(_LEAN)
    from prefect.settings import get_current_settings

    if get_current_settings().api.url:  # A profile names a server, as the command is finding out too.
        return
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            gc.freeze()
            gc.enable()
            if self.started:
                threading.Thread(target=self.follow_the_command, daemon=True).start()

        def follow_the_command(self) -> None:
            try:
                print(f"http://127.0.0.1:{self.servers[0].sockets[0].getsockname()[1]}/api", flush=True)
                sys.stdin.read()  # It closes if the command is killed.
            finally:
                self.should_exit = True

    app = create_app(ephemeral=True)
    Server(uvicorn.Config(app, "127.0.0.1", 0, log_level="error", lifespan="on", timeout_graceful_shutdown=2)).run()


if __name__ == "__main__":
    main()

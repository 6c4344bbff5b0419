"""A client of PostgreSQL that remembers every transaction which was committed."""

import subprocess
import threading
import time

from guests import Guest
from processes import attempt, output_of, wait_until


def psql(node: Guest) -> list[str]:
    address = f"host=127.0.0.1 port={node.postgres_port} user=postgres sslmode=disable connect_timeout=300"
    return ["psql", "-XqAt", "--set=ON_ERROR_STOP=1", address]


class Database:
    def __init__(self) -> None:
        self.committed: set[int] = set()

    def connect(self, node: Guest) -> None:
        """Checks that every committed row is there, and then inserts rows until the connection ends."""
        query = "CREATE TABLE IF NOT EXISTS rows (id serial PRIMARY KEY); SELECT id FROM rows;"
        wait_until("PostgreSQL answers", lambda: attempt(*psql(node), stdin="SELECT 1").returncode == 0)
        missing = self.committed - set(map(int, output_of(attempt(*psql(node), stdin=query)).split()))
        assert not missing, f"{len(missing)} committed rows are missing, from {min(missing)} on"
        pipe = subprocess.PIPE
        self.client = subprocess.Popen(psql(node), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        self.writer = threading.Thread(target=self.write, args=[self.client], daemon=True)
        self.writer.start()
        self.check_progress()

    def write(self, client: subprocess.Popen[str]) -> None:
        assert client.stdin and client.stdout
        try:
            while True:
                print("INSERT INTO rows DEFAULT VALUES RETURNING id;", file=client.stdin, flush=True)
                row = client.stdout.readline()
                if not row:
                    return
                self.committed.add(int(row))
                time.sleep(0.1)
        except BrokenPipeError:
            return

    def check_progress(self) -> None:
        """Waits for more commits on the same connection. An I/O error would have ended that."""
        goal = len(self.committed) + 20

        def is_reached() -> bool:
            assert self.writer.is_alive(), "the connection to PostgreSQL has ended"
            return len(self.committed) >= goal

        wait_until("more transactions commit", is_reached, pause=0.5)

    def wait_for_end(self) -> None:
        wait_until("the connection ends", lambda: not self.writer.is_alive())
        self.client.wait()

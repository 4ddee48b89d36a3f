"""The workload on Flower's deprecated gRPC transport.

Usage: `legacy.py server ADDRESS CLIENT_COUNT ROUND_COUNT` or `legacy.py client ADDRESS CLIENT_INDEX`. The
working directory must hold cert.pem and key.pem, and receives the result.
"""

import sys
import time
from pathlib import Path

import workload
from flwr.client import NumPyClient, start_client
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

CERTIFICATE_PATH = Path("cert.pem")
KEY_PATH = Path("key.pem")


class ConstantUpdateClient(NumPyClient):
    """A client that adds the same update to the model in every round."""

    def __init__(self, client_index: int) -> None:
        self._update = workload.generate_update(client_index)
        self._example_count = workload.get_example_count(client_index)

    def fit(
        self, parameters: workload.Arrays, config: object
    ) -> tuple[workload.Arrays, int, dict[str, float]]:
        """Return the updated model, this client's example count, and no metrics."""
        return workload.apply_update(parameters, self._update), self._example_count, {}


class TimedFedAvg(FedAvg):
    """FedAvg with all `client_count` clients in every round, which records when each round ends."""

    def __init__(self, client_count: int) -> None:
        initial_parameters = ndarrays_to_parameters(workload.create_initial_arrays())
        super().__init__(
            fraction_evaluate=0,
            min_fit_clients=client_count,
            min_available_clients=client_count,
            initial_parameters=initial_parameters,
        )
        self.evaluation_times_s: list[float] = []
        self.latest_parameters = initial_parameters

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        """Record the time and the model. Flower calls this before the first round, and after each round.

        An `evaluate_fn` is called at the same times, but would add the decoding of the arrays to the round.
        """
        self.evaluation_times_s.append(time.perf_counter())
        self.latest_parameters = parameters


def run_client(address: str, client_index: int) -> None:
    """Serve the server at `address` until it disconnects."""
    client = ConstantUpdateClient(client_index).to_client()
    start_client(server_address=address, client=client, root_certificates=CERTIFICATE_PATH.read_bytes())


def run_server(address: str, client_count: int, round_count: int) -> None:
    """Run `round_count` rounds, verify the model, and write the rounds' durations."""
    certificate = CERTIFICATE_PATH.read_bytes()
    strategy = TimedFedAvg(client_count)
    start_server(
        server_address=address,
        config=ServerConfig(num_rounds=round_count),
        strategy=strategy,
        certificates=(certificate, certificate, KEY_PATH.read_bytes()),
    )
    round_end_times_s = strategy.evaluation_times_s[1:]
    final_arrays = parameters_to_ndarrays(strategy.latest_parameters)
    workload.verify_arrays(final_arrays, client_count, len(round_end_times_s))
    workload.write_round_durations(Path.cwd(), round_end_times_s)


def main() -> None:
    """Run the role that the command line names."""
    role, address, *integer_arguments = sys.argv[1:]
    if role == "client":
        run_client(address, *map(int, integer_arguments))
    else:
        run_server(address, *map(int, integer_arguments))


if __name__ == "__main__":
    main()

import httpx
import pytest
import tenacity

# The server answers 503 while another request writes to its SQLite file. Prefect's own client tries again too.
_while_busy = tenacity.retry(
    retry=tenacity.retry_if_result(lambda response: response.status_code == httpx.codes.SERVICE_UNAVAILABLE),
    wait=tenacity.wait_random(0.05, 0.5),
    stop=tenacity.stop_after_delay(60),
)


class Api:
    """Prefect's REST API, which is what its UI shows."""

    def __init__(self, url):
        self.env, self._client = {"PREFECT_API_URL": url}, httpx.Client(base_url=url, timeout=60)

    def get(self, path, **query):
        return self._request("GET", path, params=query).raise_for_status().json()

    def post(self, path, **body):
        return self._request("POST", path, json=body)

    def patch(self, path, **body):
        return self._request("PATCH", path, json=body)

    @_while_busy
    def _request(self, method, path, **options):
        return self._client.request(method, path, **options)

    def find(self, kind, **filters):
        return self.post(f"/{kind}/filter", **filters).raise_for_status().json()

    def runs(self, flow, deployment=None):
        """Those that have begun, oldest first."""
        filters = {"deployments": {"name": {"any_": [deployment]}}} if deployment else {}
        runs = self.find("flow_runs", flows={"name": {"any_": [flow]}}, sort="EXPECTED_START_TIME_ASC", **filters)
        return [run for run in runs if run["state_type"] != "SCHEDULED" or not run["auto_scheduled"]]

    def of_run(self, kind, run):
        return self.find(kind, **{kind: {"flow_run_id": {"any_": [run["id"]]}}})

    def artifacts(self, run):
        return {artifact["key"]: artifact["data"] for artifact in self.of_run("artifacts", run)}


@pytest.fixture(scope="module")
def api(prefect_api):
    return Api(prefect_api)

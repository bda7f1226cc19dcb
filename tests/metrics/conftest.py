from tests.run.conftest import no_reports_by_the_clock  # noqa: F401

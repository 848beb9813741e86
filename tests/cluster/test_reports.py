"""Two clusters that failed under SGLang, each as four nodes behind a router."""

import pytest
from reported_clusters import CLUSTERS, expect_one_servers_answers
from router_process import Router


@pytest.mark.parametrize("name", CLUSTERS)
def test_a_reported_cluster_gives_one_servers_answers(tmp_path, name):
    expect_one_servers_answers(tmp_path, name, Router)

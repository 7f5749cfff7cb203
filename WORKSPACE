workspace(name = "lacuna")

load("//tools:repositories.bzl", "lacuna_repositories", "offline_stubs")

offline_stubs()

lacuna_repositories()

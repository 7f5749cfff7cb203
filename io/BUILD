load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "io",
    layers = ["tensor"],
    users = [],
    deps = ["@lacuna_env//:json"],
)

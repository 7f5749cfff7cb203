load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "nn",
    # These let the compiler vectorise the optimizers' loops.
    kernel_copts = [
        "-O3",
        "-fno-math-errno",
    ],
    layers = [
        "engine",
        "observers",
        "ops",
        "sparse",
        "tensor",
    ],
    users = [
        "inspect",
        "io",
    ],
    deps = ["@lacuna_env//:highway"],
)

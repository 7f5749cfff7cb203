package(default_visibility = ["//visibility:public"])

filegroup(
    name = "libraries",
    srcs = glob(["lib/*"]),
)

cc_library(
    name = "sentencepiece",
    srcs = [":libraries"],
    hdrs = glob(["include/*.h"]),
    includes = ["include"],
)

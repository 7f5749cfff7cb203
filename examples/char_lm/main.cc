// Trains a character-level GPT with sliding-window attention, and lets it write.
// Read gpt.h for the model and train.cc for the loop; run.cc handles the command line and the files.

#include "examples/char_lm/run.h"

int main(int argc, char** argv) {
  return examples::run_main<char_lm::Flags>(argc, argv, "char_lm", char_lm::declare, [](const char_lm::Flags& flags) {
    char_lm::Crew alone;
    char_lm::run(flags, alone);
  });
}

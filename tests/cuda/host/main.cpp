// Usage: check NAME [file.cu:line of a barrier to leave out]
#include <map>

#include "check.h"

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> checks = {
      {"merge", check_merge}, {"prune", check_prune}, {"nms", check_nms}, {"long_nms", check_long_nms}};
  if (count > 2) host::skipped_barrier = arguments[2];
  checks.at(arguments[1])();
}

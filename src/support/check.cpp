#include "support/check.h"

#include <charconv>
#include <iterator>

namespace zellige {

void append_text(std::string& out, double number) {
  char text[32];
  out.append(text, std::to_chars(std::begin(text), std::end(text), number).ptr);
}

void fail_internally(const char* file, int line, const std::string& message) {
  const std::string_view path = file;
  fail<InternalError>("internal error in zellige, please report it: ", message, " (", path.substr(path.rfind('/') + 1),
                      ":", line, ")");
}

}  // namespace zellige

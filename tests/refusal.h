#pragma once

#include <gmock/gmock.h>

// The statement throws exactly this kind of error, or one derived from it, and the message says why.
#define EXPECT_REFUSED(Error, words, ...) \
  EXPECT_THAT([&] { __VA_ARGS__; }, ::testing::ThrowsMessage<Error>(::testing::HasSubstr(words)))

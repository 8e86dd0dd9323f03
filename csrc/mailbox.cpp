#include "mailbox.h"

#include <algorithm>
#include <climits>
#include <functional>
#include <thread>

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace relight {
namespace {

// std::atomic's own wait works only within a process.
void sleep_while([[maybe_unused]] std::atomic<std::uint32_t>& word, [[maybe_unused]] std::uint32_t value) {
#if defined(__linux__)
  syscall(SYS_futex, &word, FUTEX_WAIT, value, nullptr, nullptr, 0);
#else
  std::this_thread::sleep_for(std::chrono::microseconds(50));
#endif
}

void wake_all([[maybe_unused]] std::atomic<std::uint32_t>& word) {
#if defined(__linux__)
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
}

// In tasks large enough to be worth handing to another thread.
template <class Body>
void for_each_row(ThreadPool& pool, int rows, int width, const Body& body) {
  const int together = ceil_div(16384, width);
  pool.for_each(ceil_div(rows, together), [&](int task, Scratch&) {
    for (int row = task * together; row < std::min(rows, (task + 1) * together); ++row) body(row);
  });
}

std::vector<float*> next_of_each(const std::vector<Mailbox*>& mailboxes) {
  std::vector<float*> posts;
  for (Mailbox* mailbox : mailboxes) posts.push_back(mailbox->next());
  return posts;
}

}  // namespace

std::size_t Mailbox::bytes(int slots, std::size_t slot_floats) {
  return sizeof(Header) + slots * slot_floats * sizeof(float);
}

Mailbox::Mailbox(void* memory, int slots, std::size_t slot_floats, int spin_microseconds)
    : header_(static_cast<Header*>(memory)),
      floats_(reinterpret_cast<float*>(header_ + 1)),
      slots_(slots),
      slot_floats_(slot_floats),
      spin_(spin_microseconds) {}

void Mailbox::post(ThreadPool& pool, const Step& step, Rows x, Rows added) {
  const Rows to{slot(header_->posts.load()), x.width, x.logit_rows_only};
  for_each_row(pool, x.count(step), x.width, [&](int row) {
    if (added.data) {
      std::transform(x.row(row), x.row(row) + x.width, added.row(row), to.row(row), std::plus<>());
    } else {
      std::copy_n(x.row(row), x.width, to.row(row));
    }
  });
  ++header_->posts;
  if (header_->sleepers.load()) wake_all(header_->posts);
}

float* Mailbox::next() {
  const auto missing = [&] { return header_->posts.load() == taken_; };
  const auto deadline = std::chrono::steady_clock::now() + spin_;
  while (missing() && std::chrono::steady_clock::now() < deadline) relax();
  while (missing()) {
    ++header_->sleepers;
    sleep_while(header_->posts, taken_);
    --header_->sleepers;
  }
  return slot(taken_++);
}

void sum_posts(ThreadPool& pool, const Step& step, const std::vector<Mailbox*>& mailboxes, Rows out) {
  const std::vector<float*> posts = next_of_each(mailboxes);
  for_each_row(pool, out.count(step), out.width, [&](int row) {
    const std::size_t start = std::size_t(row) * padded(out.width);
    float* total = out.row(row);
    std::copy_n(posts[0] + start, out.width, total);
    for (std::size_t rank = 1; rank < posts.size(); ++rank) {
      std::transform(total, total + out.width, posts[rank] + start, total, std::plus<>());
    }
  });
}

void join_posts(ThreadPool& pool, const Step& step, const std::vector<Mailbox*>& mailboxes,
                const std::vector<int>& widths, Rows out) {
  const std::vector<float*> posts = next_of_each(mailboxes);
  if (!out.data) return;
  for_each_row(pool, out.count(step), out.width, [&](int row) {
    float* to = out.row(row);
    for (std::size_t rank = 0; rank < posts.size(); ++rank) {
      to = std::copy_n(posts[rank] + std::size_t(row) * padded(widths[rank]), widths[rank], to);
    }
  });
}

}  // namespace relight

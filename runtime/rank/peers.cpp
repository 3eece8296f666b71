#include "runtime/rank/peers.hpp"

#include <map>
#include <utility>

namespace stillframe {
namespace {

// The first character of a result says what the rest is.
constexpr char kValue = '=';
constexpr char kError = '!';
constexpr char kDamage = '#';

// Rank 0 knows who is missing, so the others give it time to say so.
constexpr std::chrono::seconds kHeadStart{2};

std::string unwrap(const std::string& result) {
  if (result.at(0) == kDamage) throw Damage(result.substr(1));
  if (result.at(0) == kError) throw Error(result.substr(1));
  return result.substr(1);
}

std::string hello_key(int rank) { return concat("stillframe/hello/", rank); }
std::string welcome_key(const std::string& nonce) { return "stillframe/welcome/" + nonce; }

// Reports the lowest rank's failure. An I/O error outranks damage, which would set a checkpoint aside.
void raise_first_failure(const std::vector<std::string>& results) {
  for (const char kind : {kError, kDamage}) {
    const auto first = std::ranges::find(results, kind, [](const std::string& result) { return result[0]; });
    if (first == results.end()) continue;
    const bool unanimous = std::ranges::count(results, *first) == std::ssize(results);
    unwrap(unanimous ? *first : concat(kind, "rank ", first - results.begin(), ": ", first->substr(1)));
  }
}

template <class Work>
std::string result_of(const Work& work) {
  try {
    work();
    return {kValue};
  } catch (const Damage& damage) {
    return concat(kDamage, damage.what());
  } catch (const Error& error) {
    return concat(kError, error.what());
  }
}

}  // namespace

Peers::Peers(std::shared_ptr<JobStore> store, int rank, int world_size, Patience patience)
    : store_(std::move(store)), rank_(rank), world_size_(world_size), patience_(std::move(patience)) {
  rank == 0 ? welcome_all() : introduce_self();
}

// A restarted job may meet its predecessor's keys. Answering a stale nonce harms nobody.
void Peers::welcome_all() {
  launch_ = random_id();
  std::map<int, std::string> waiting;
  for (int rank = 1; rank < world_size_; ++rank) waiting[rank];
  const bool all_joined = patience_.poll([&] {
    for (auto& [rank, answered] : waiting) {
      const std::string nonce = store_->has(hello_key(rank)) ? store_->get(hello_key(rank)) : answered;
      if (nonce != std::exchange(answered, nonce)) store_->set(welcome_key(nonce), launch_);
    }
    std::erase_if(waiting, [&](const auto& entry) {
      return !entry.second.empty() && store_->has(key(concat("joined/", entry.first)));
    });
    return waiting.empty();
  });
  std::vector<int> missing;
  missing.reserve(waiting.size());
  for (const auto& [rank, answered] : waiting) missing.push_back(rank);
  if (!all_joined)
    throw Error(format_ranks(missing), " did not join within ", patience_.in_words(),
                ". Every rank must make this call");
  for (int rank = 1; rank < world_size_; ++rank) store_->remove(key(concat("joined/", rank)));
}

void Peers::introduce_self() {
  const std::string nonce = random_id();
  store_->set(hello_key(rank_), nonce);
  if (!patience_.poll([&] { return store_->has(welcome_key(nonce)); })) {
    throw Error("rank 0 did not join within ", patience_.in_words(), ". Every rank must make this call");
  }
  launch_ = store_->get(welcome_key(nonce));
  store_->remove(welcome_key(nonce));
  store_->set(key(concat("joined/", rank_)), "1");
}

std::vector<int> Peers::ranks_without(const std::string& prefix) {
  std::vector<int> ranks;
  for (int rank = 1; rank < world_size_; ++rank) {
    if (!store_->has(concat(prefix, rank))) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<std::string> Peers::collect(const std::string& round, const std::string& own_question) {
  std::vector<std::string> questions{own_question};
  const auto all_asked = [&] {
    throw_if_given_up();
    return world_size_ == 1 || store_->add(round + "asked", 0) == world_size_ - 1;
  };
  if (!patience_.poll(all_asked))
    throw Error(format_ranks(ranks_without(round + "question/")), " did not answer within ", patience_.in_words());
  for (int rank = 1; rank < world_size_; ++rank) {
    questions.push_back(store_->get(concat(round, "question/", rank)).substr(1));
    store_->remove(concat(round, "question/", rank));
  }
  store_->remove(round + "asked");
  return questions;
}

std::string Peers::consult(const std::string& question, const Decide& decide) {
  const std::string round = key(concat("round/", ++rounds_, "/"));
  if (rank_ != 0) {
    const std::string answer_key = concat(round, "answer/", rank_);
    store_->set(concat(round, "question/", rank_), kValue + question);
    store_->add(round + "asked", 1);
    const auto answered = [&] { return store_->has(answer_key) || (throw_if_given_up(), false); };
    if (!patience_.lasting(patience_.timeout + kHeadStart).poll(answered))
      throw Error("rank 0 did not answer within ", patience_.in_words());
    const std::string answer = store_->get(answer_key);
    store_->remove(answer_key);
    return unwrap(answer);
  }
  std::vector<std::string> answers;
  const std::string result = result_of([&] { answers = decide(collect(round, question)); });
  const auto answer_for = [&](int rank) {
    return answers.empty() ? result : result + answers[answers.size() == 1 ? 0 : rank];
  };
  for (int rank = 1; rank < world_size_; ++rank) store_->set(concat(round, "answer/", rank), answer_for(rank));
  // This process may be serving the store, and may exit as soon as this returns.
  patience_.lasting(kHeadStart).poll([&] { return std::ssize(ranks_without(round + "answer/")) == world_size_ - 1; });
  return unwrap(answer_for(0));
}

std::string Peers::confer(const std::function<std::string()>& work, const Decide& decide) {
  std::string question;
  const std::string result = result_of([&] { question = work(); });
  return consult(result + question, [&](std::vector<std::string> results) {
    raise_first_failure(results);
    for (std::string& one : results) one.erase(0, 1);
    return decide(std::move(results));
  });
}

void Peers::together(const std::function<void()>& work) {
  confer(
      [&] {
        work();
        return "";
      },
      [](const auto&) { return std::vector<std::string>{""}; });
}

std::string Peers::from_first(const std::function<std::string()>& work) {
  return consult("", [&](const std::vector<std::string>&) { return std::vector{work()}; });
}

void Peers::give_up(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (given_up_.empty()) given_up_ = cause;
}

void Peers::throw_if_given_up() {
  const std::scoped_lock lock(mutex_);
  if (!given_up_.empty()) throw Error(given_up_);
}

}  // namespace stillframe

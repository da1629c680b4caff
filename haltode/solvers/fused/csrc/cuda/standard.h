// The little of C++'s standard library that the solver uses, which NVRTC does not have.
//
// Memory comes from `allocate` and is never given back: a thread's lasts until it ends.
#pragma once

#define HALTODE_INLINE inline __attribute__((always_inline))
#define HALTODE_NOINLINE __attribute__((noinline))

#ifdef __CUDACC_RTC__
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

HALTODE_INLINE void exit_thread() { asm volatile("exit;"); }
#endif

char* allocate(size_t bytes);

namespace standard {

using ::ceil, ::copysign, ::floor, ::fmod, ::isfinite, ::isnan, ::memcpy, ::nearbyint, ::sqrt, ::trunc;
using ::acos, ::acosh, ::asin, ::asinh, ::atan2, ::cos, ::erf, ::erfc, ::sin;
using ::cosh, ::exp2, ::hypot, ::log10, ::log2, ::pow, ::sinh;
using ::std::initializer_list;

template <bool kFirst, class A, class B>
struct conditional {
  using type = A;
};
template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool kFirst, class A, class B>
using conditional_t = typename conditional<kFirst, A, B>::type;

template <class T>
struct numeric_limits {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr T epsilon() { return kSingle ? 0x1p-23 : 0x1p-52; }
  static constexpr T min() { return kSingle ? 0x1p-126 : 0x1p-1022; }
  static constexpr T max() { return kSingle ? 0x1.fffffep127 : 0x1.fffffffffffffp1023; }
  static constexpr T infinity() { return __builtin_bit_cast(double, 0x7ff0000000000000); }
  static constexpr T quiet_NaN() { return __builtin_bit_cast(double, 0x7ff8000000000000); }
};

template <class T>
constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T>
constexpr T max(T a, T b) { return a < b ? b : a; }
template <class T>
constexpr T clamp(T x, T low, T high) { return x < low ? low : high < x ? high : x; }
template <class T>
T abs(T x) { return ::fabs(x); }

template <class T>
T&& move(T& x) { return static_cast<T&&>(x); }
template <class T, class U = T>
T exchange(T& x, U&& replacement) {
  T old = move(x);
  x = static_cast<U&&>(replacement);
  return old;
}

template <class T, class U>
void fill_n(T* out, ptrdiff_t count, const U& value) {
  for (ptrdiff_t i = 0; i < count; ++i) out[i] = value;
}
template <class T, class U>
void copy_n(const T* from, ptrdiff_t count, U* out) {
  for (ptrdiff_t i = 0; i < count; ++i) out[i] = from[i];
}
template <class T, class Test>
bool any_of(T* first, T* end, Test test) {
  while (first != end && !test(*first)) ++first;
  return first != end;
}
template <class T, class Test>
bool all_of(T* first, T* end, Test test) {
  return !any_of(first, end, [&](T& x) { return !test(x); });
}

template <class T>
struct atomic {
  unsigned long long value;
  T fetch_add(T count) { return atomicAdd(&value, static_cast<unsigned long long>(count)); }
};

template <class T>
struct unique_ptr {
  T* pointer = nullptr;
  T* get() const { return pointer; }
  T* operator->() const { return pointer; }
  T& operator*() const { return *pointer; }
  explicit operator bool() const { return pointer; }
};

template <class T, class... Arguments>
unique_ptr<T> make_unique(Arguments&&... arguments) {
  return {new (allocate(sizeof(T))) T(static_cast<Arguments&&>(arguments)...)};
}

// It is moved but never copied, and its items need no destructor. It serves as a queue too.
template <class T>
class vector {
 public:
  vector() = default;
  vector(vector&& other) { *this = move(other); }
  vector& operator=(vector&& other) {
    first_ = exchange(other.first_, nullptr), end_ = exchange(other.end_, nullptr), limit_ = exchange(other.limit_, nullptr);
    return *this;
  }
  explicit vector(size_t count) {
    for (reserve(count); end_ != limit_;) new (end_++) T();
  }
  vector(size_t count, const T& value) {
    for (reserve(count); end_ != limit_;) new (end_++) T(value);
  }
  vector(const T* first, const T* end) {
    for (reserve(end - first); first != end;) new (end_++) T(*first++);
  }

  size_t size() const { return end_ - first_; }
  bool empty() const { return end_ == first_; }
  T* data() const { return first_; }
  T* begin() const { return first_; }
  T* end() const { return end_; }
  T& operator[](size_t i) const { return first_[i]; }
  T& front() const { return *first_; }
  T& back() const { return end_[-1]; }

  void clear() { end_ = first_; }
  void pop_back() { --end_; }
  void pop_front() { ++first_; }
  void push_back(T item) { emplace_back(move(item)); }

  template <class... Arguments>
  void emplace_back(Arguments&&... arguments) {
    if (end_ == limit_) reserve(2 * size() + 2);
    new (end_++) T(static_cast<Arguments&&>(arguments)...);
  }

  HALTODE_NOINLINE void reserve(size_t count) {
    if (count <= size_t(limit_ - first_)) return;
    T *from = first_, *end = end_;
    first_ = end_ = reinterpret_cast<T*>(allocate(count * sizeof(T))), limit_ = first_ + count;
    while (from != end) new (end_++) T(move(*from++));
  }

 private:
  T *first_ = nullptr, *end_ = nullptr, *limit_ = nullptr;
};

template <class T>
using deque = vector<T>;

}  // namespace standard

#define std standard

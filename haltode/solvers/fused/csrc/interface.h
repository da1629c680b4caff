// All that Python and the kernel must agree on. interface.py reads this file, so it has only
// enums, integer constants, and structs with one field to a line.
#pragma once

// The values of haltode.Status.
enum Status {
  kReachedEnd,
  kEvent,
  kMaxSteps,
  kMaxEvents,
  kNonfinite,
  kStepTooSmall,
  kGrazing,
  kInconsistent,
};

// ---- A program: the arithmetic of one pass. It is an array of integers that begins with
// `Program`.

// The places in a frame that the control flow reads or writes. A program has those that it needs.
enum Slot {
  kRtol,
  kAdjointRtol,
  kAdjointFloor,
  kIntegralTolerance,
  kAtol,
  kMask,  // 1 in the lanes that a routine is to change, and 0 in the others

  // What the pass solves for (y, its adjoint or its tangent), and the derivative of that.
  kState,
  kSlope,
  kNextState,
  kNextSlope,
  kError,       // of the attempt: a mean square in tolerances, or NaN
  kFactor,      // the next step, as a multiple of this one
  kIterating,   // 1 where Newton's method is to go on
  kLeastScale,  // the largest size that a stiff adjoint or tangent has had
  kNegligible,  // 1 where the step is too short to have its error controlled

  // A time within the step is kTime + (kTimeRest + c kStep), which keeps the clock's precision.
  kStep,
  kTime,
  kTimeRest,
  kFirstTime,  // at c = 0
  kLastTime,   // at c = 1
  kEarliest,   // The field sees only times within these two, which are just inside the jumps.
  kLatest,

  // The forward step as polynomials in theta: for each entry, from the constant coefficient up.
  kDense,
  kRecorded,  // what the tape has of a step
  kTheta,
  // Where a later pass's step lies in it: theta = kFraction + c kRate.
  kFraction,
  kRate,
  kFirstFraction,
  kLastFraction,

  // The arguments and the result of the user's functions, and of their derivatives.
  kPoint,  // the state, and then the item of an impulse
  kPointTime,
  kCotangent,
  kResult,  // A gradient is that in the state and then that in t.
  kVelocity,

  kNoise,  // the normal numbers of an SDE's step

  kSides,          // (Side, events)
  kSamples,        // (kCells + 1, events)
  kEventsAtEnd,    // of the step
  kMayReachZero,   // 1 where the samples are worth a closer look
  kEventGradient,  // dg/dy and dg/dt
  kEventSlope,     // |dg/dtheta|
  kSurfaceOffset,  // the shift of y and t that takes a row off the surface of an event

  // The integral for the parameters' gradient. Its error is judged by one scalar integrand, s.
  kAdjointDense,  // like kDense, and then the adjoints of the quadrature variables
  kAdjointFraction,
  kAdjointRate,
  kIntegrandAtStart,
  kIntegrandAtEnd,
  kIntegrand,      // at the nodes, and then at the two ends
  kPanelIntegral,  // of s
  kPanelSize,      // the integral of |s|
  kPanelError,
  kCheck,  // the estimate of that error, before its safety factor and for a width of 1

  // (powers + 1, state): the sums of dL/dys over a step's saved times, times each power of their
  // place in the step; and then the largest size that the plain sum has on the way.
  kMoments,
  kSpreading,        // 1 where a continuous adjoint's step crosses saved times
  kStateBefore,      // such a step, and before the jump at its start
  kSpreadIntegrals,  // of s and of |s|, over those steps of the row so far

  // The discrete adjoint's gradients: in a shift of all the steps, and in kStep.
  kShiftGradient,
  kStepGradient,

  kSlots,
};

// What is known about one event of one row.
enum Side {
  kLastReading,
  kZero,        // A row that starts on the surface takes this value of g for zero,
  kSignAtZero,  // and reads it as this tiny number.
  kValueAtStop,
  kRounding,        // how much g changes within the bracket of the root
  kSignBeforeRoot,  // 0 unless it crosses in the bracket
  kFired,
  kSideFields,
};

constexpr int kCells = 8;  // in which a step is searched for events
// The terms of most dense outputs, up to which jumps can be spread; and the most of any.
constexpr int kPowers = 5;
constexpr int kMostPowers = 8;
// A row's adjoint spreads its jumps if it has so many saved times for each forward step. With
// fewer, landing on each costs less.
constexpr int kSavesToSpread = 4;

// The routines that the control flow runs by name. Those that a pass does not need are empty.
enum Routine {
  kSetUp,     // whatever depends on no row
  kEvaluate,  // kVelocity = f(kPointTime, kPoint)
  kRestart,   // kSlope, for the lanes of kMask. kError is NaN where that is not finite.
  // From kState, kSlope and the distance to the limit in kStep, a length to try in kFactor.
  kChooseFirstStep,
  // Newton's method for the algebraic entries of the lanes of kMask. The first finds an update, and
  // its size in kError. The second applies it, or halves it and sets kIterating.
  kLineariseConstraints,
  kTryUpdate,
  kBeginNewton,
  kIterateNewton,
  kAttempt,
  kAdvance,  // the lanes of kMask, to the end of their step
  kWriteDense,
  kWriteDenseOfQuadratures,
  kInterpolate,      // kPoint, at kTheta
  kCorrectVelocity,  // kVelocity, from the field's value to the path's own derivative
  kSampleEvents,     // kSamples and kMayReachZero
  kEventsAtPoint,
  kEventsInStep,  // at kTheta
  kEventDerivative,
  kEventSlopeInStep,  // kEventGradient and kEventSlope, at kTheta
  kIntegrateStep,     // the whole of a backward step as one panel
  kPlaceNode,         // kPoint, kPointTime and kCotangent at the fraction kTheta of a panel
  kProjectIntegrand,  // s at that point, in kResult
  kEstimatePanel,
  kBeginSpreading,    // kRestart, after the jump at the start of the steps of kSpreading
  kAttemptSpreading,  // kAttempt, where some lanes spread
  kEndSpreading,      // the jump at the end for the lanes of kMask, and kStateBefore for the others
  kRoutines,
};

// So many items, from this integer of the program on.
struct List {
  int32_t first;
  int32_t count;
};

// Entries of a frame: the first, and the step to each next one.
struct Run {
  int32_t first;
  int32_t step;
};

// interpreter.h says what the operands are to each instruction.
struct Instruction {
  int32_t operation;
  int32_t count;
  Run out;
  Run a;
  Run b;
  Run c;
};

// An entry of a frame, and the place of a number among the shared ones, the constants or a row's.
struct Binding {
  int32_t entry;
  int32_t index;
};

// `length` items of `stride` numbers each, within the shared numbers or the row's data.
struct LookupTable {
  int32_t per_row;
  int32_t offset;
  int32_t stride;
  int32_t length;
};

// One of the numbers of a matrix's LU factors.
struct MatrixEntry {
  int32_t column;
  int32_t pivot;   // the place of that unknown's own row
  int32_t source;  // among the Jacobian's values, or -1 for a zero
};

struct MatrixRow {
  int32_t unknown;
  int32_t mass;
  int32_t diagonal;  // This and the two lists are places among the matrix's entries.
  List lower;        // in the order of their pivots
  List upper;
};

// The pattern of a matrix and of its factors, with the rows in the order of their elimination.
struct Matrix {
  List rows;
  List entries;
  int32_t block;  // So many of the last rows are dense, and so are their entries, which come last.
};

// One of the columns of the event function g.
struct EventColumn {
  int32_t owner;  // which of the user's events it belongs to
  int32_t direction;
  int32_t reset;  // its place among the functions, or -1
};

// A gradient in one element of a table's items.
struct TableTerm {
  LookupTable table;  // For a shared one, the offset is among the sums.
  int32_t element;
};

// A gradient in a matrix, which is the outer product of two runs of a point's factors.
struct Product {
  int32_t rows;
  int32_t columns;
  int32_t left;
  int32_t right;
  int32_t first_sum;
};

// Where a function's pullback leaves its gradient in the parameters, for some points. A worker
// adds these terms to its sums, which the platform then hands on to the shared numbers.
struct Terms {
  int32_t points;
  int32_t singles;  // the entries for single shared numbers and then for columns of a row's data
  int32_t totals;   // the entries in which those add up meanwhile
  int32_t shared_count;
  int32_t first_sum;
  List row_columns;
  int32_t of_tables;  // (table terms, points, 2): a value, and the index of its item
  List table_terms;
  int32_t factors;  // (points, factor_size)
  int32_t factor_size;
  List products;
};

// The field comes first among the functions, then the events, and then the resets and the impulses.
constexpr int kField = 0;
constexpr int kEvents = 1;
constexpr int kFirstChange = 2;

struct Program {
  // The state is [x, q], where no derivative reads the quadrature variables q.
  int32_t state_size;
  int32_t x_size;
  List part_sizes;  // of the arrays that the final state is handed back in
  int32_t row_columns;
  int32_t functions;
  int32_t reads_time;
  List events;
  int32_t first_read;  // The events read the entries of y in this range.
  int32_t end_of_read;
  int32_t threshold_column;  // the entry of the state that stops a row at the threshold, or -1

  int32_t evaluations;        // in an attempt
  int32_t dense_evaluations;  // that its dense output takes beside those
  int32_t noises;
  int32_t adaptive;
  int32_t implicit;
  int32_t has_constraints;  // whether some entries of the state are algebraic
  int32_t dense_terms;
  int32_t recorded;   // numbers in a step of the tape
  int32_t discrete;   // whether the adjoint is
  int32_t ends_only;  // whether that leaves out the dense output and the gradients in times
  int32_t spreads;    // whether a continuous adjoint's steps may cross saved times
  int32_t corrects_velocity;
  int32_t atol_count;

  int32_t nodes;       // of the quadrature rule, all strictly inside (0, 1)
  int32_t first_node;  // among the constants
  int32_t checked;     // whether the rule has an estimate of its error
  int32_t steps_in_a_panel;
  int32_t kept;  // numbers in kAdjointDense

  int32_t frame_size;
  int32_t lasting;  // So many of the first entries carry something from one step to the next.
  int32_t slots[kSlots];
  List shared_bindings;
  List constant_bindings;
  List row_bindings;
  List terms;               // for each function, and then for the slopes if jumps are spread
  int32_t change_routines;  // the first of one for each reset and each impulse
  int32_t node_routines;    // the first of one for each node, which adds its terms
  List routines;            // each a list of instructions
};

// ---- A solve.

struct Settings {
  int64_t batch;
  int64_t max_steps;
  int64_t max_events;
  int64_t detach_time;
  int64_t impulse_count;  // So many of the first columns of the jumps each have an impulse.
  int64_t grid_count;     // of the times at which fixed steps end, or 0 if they end after `dt`
  int64_t in_step;  // All rows take the same steps, and only a discrete adjoint will read them.
  int64_t seed;
  double threshold;
  double rtol;
  double adjoint_rtol;
  double adjoint_floor;
  double integral_tolerance;
  double dt;  // 0 when the first step is to be chosen
  double dt_max;
};

// The function that applies a reset or an impulse, and which item of its values that is given.
struct Change {
  int64_t function;
  int64_t item;
};

// Each row's saved times or jumps, multiplied by its direction and sorted.
struct SortedTimes {
  const double* keys;
  const int64_t* columns;  // of each in the user's table
  int64_t count;
  int64_t stride;  // between rows
};

// What is wanted of one forward pass.
struct Request {
  int64_t record;          // A backward pass or a tangent pass may follow,
  int64_t time_gradients;  // which will want the derivative in t0, t1 or the jumps.
  Real* saved_velocities;  // (batch, saved times, state), or null
};

// The end of a row's tape.
struct Path {
  const struct Segment* last_segment;
  const struct Reset* last_reset;
  int64_t steps;
  int64_t resets;
  int64_t status;
  double direction;  // of time, 1 or -1
};

// It points to copies of the user's values. A solution solves it again to evaluate itself at other
// times, by when the user may have changed the originals.
struct Solve {
  Settings settings;
  Request request;
  const Real* y0;  // (batch, the size of the first part of the state). Any others start at zero.
  const Real* atol;
  const Real* shared;    // a zero, the shared tensors, the Python numbers and the literals
  const Real* row_data;  // each row's part of each tensor of `args`
  const double* t0;
  const double* t1;
  const double* grid;
  const Change* impulses;
  SortedTimes jumps;
  SortedTimes saved;
  Path* paths;
};

// A program, with the numbers that it reads.
struct Code {
  const int32_t* program;
  const Real* constants;
  const Real* weights;  // of its matrices, in the order in which the platform multiplies
};

constexpr int kMostParts = 4;

// The differentiable results; or their tangents; or the gradients of the loss in them, of which any
// may be null.
struct Results {
  Real* t;              // (batch)
  Real* saved;          // (batch, saved times, state)
  Real* reset_times;    // (batch, most_resets)
  Real* y[kMostParts];  // (batch, size) for each part of the state
  int64_t most_resets;
};

// The gradients of the inputs, or their tangents. Each has the shape of its input, or is null.
struct Inputs {
  Real* y0;
  double* t0;
  double* t1;
  double* saved;
  double* jumps;
};

// The rows of `counts`. A backward pass has only kStatus and kEvaluations, and a tangent pass only
// kStatus.
enum Count {
  kStatus,
  kFiredEvent,
  kSteps,
  kRejected,
  kEvaluations,
  kResets,
  kNextStep,  // the bits of a double
  kCounts,
};

// For one row: the integrals of s and of |s| so far, and how many panels have been halved.
struct RowIntegral {
  double total;
  double size;
  int64_t splits;
};

// What one pass reads and writes. Each row is written by one worker alone. All that a backward or a
// tangent pass writes to must start as zeros.
struct Pass {
  Solve solve;
  Code code;
  Results results;
  Inputs inputs;
  int64_t* counts;  // (kCounts, batch)
  RowIntegral* integrals;
  Real* row_gradients;  // laid out as the rows' data is
};

// ---- The entry points on a CPU.

enum Progress {
  kDone,
  kDoneWithFailures,
  kUnfinished,
  kOutOfMemory,
};

// A (batch, count) table whose rows are `stride` apart, which is 0 if they are all the same.
struct TimeTable {
  const double* times;
  int64_t count;
  int64_t stride;
};

// The kernel copies all that this and the next point to.
struct ProgramSpec {
  const int32_t* program;
  const double* constants;
  const int32_t* weights;  // the place of each among the shared numbers, column by column
  const int32_t* targets;  // the shared number that each sum belongs to
  int64_t program_size;
  int64_t constant_count;
  int64_t weight_count;
  int64_t sum_count;
};

struct ProblemSpec {
  Settings settings;
  const Real* y0;
  int64_t y0_size;
  const Real* const* tensors;  // those of `args`, (batch, size) each; and then the shared ones
  const int64_t* sizes;        // of those
  int64_t row_tensors;
  int64_t shared_tensors;
  const double* numbers;  // the Python numbers and the literals
  int64_t number_count;
  const double* atol;
  int64_t atol_count;
  const double* each_t0;  // (batch), or null to use `t0`
  const double* each_t1;
  double t0;
  double t1;
  const double* grid;
  const Change* impulses;
  TimeTable jumps;
};

struct PassSpec {
  const void* program;
  const void* compiled;  // its routines, or null to interpret them
  int64_t vectors;       // in a tile
  int64_t threads;
  Results results;
  Inputs inputs;
  int64_t* counts;
};

// Some points at which to run one of the functions, and its pullback.
struct Points {
  int64_t function;
  int64_t count;
  int64_t results;
  const Real* shared;
  const Real* row_data;    // with a row for each point
  const Real* inputs;      // (count, state + 2): the state, the item of an impulse, and the time
  const Real* cotangents;  // (count, results)
  Real* values;            // (count, results)
  // The gradients of the sum of cotangents times values. They must start as zeros.
  double* shared_gradient;
  Real* row_gradient;
  Real* input_gradient;
};

// ---- The entry points on a GPU.

// What a launch tells the host. It starts as zeros.
struct Report {
  int64_t heap_used;    // which is more than the heap has if some worker found no room
  int64_t chunk_bytes;  // that a worker takes from it at once
  int64_t unfinished;   // whether some worker has more to do
  int64_t most_turns;   // that any has had
  int64_t next_row;
};

constexpr int kSuspendedBytes = 768;  // for a worker's variables

struct Launch {
  const Pass* arguments;
  int64_t workers;
  int64_t resuming;
  int64_t turns;    // A worker is suspended once it has had so many in all,
  int64_t round;    // which is so many more than in the round before.
  char* suspended;  // room for each worker's variables and the lasting part of its frame
  int64_t suspended_bytes;
  char* heap;
  int64_t heap_bytes;
  Report* report;

  // For a backward pass. The worker w takes the rows order[w], order[w + workers], and so on.
  const int64_t* order;
  double* sums;  // (workers, sum_count), without those of the products
  int64_t sum_count;
  Real* const* factors;  // for each of the program's terms, (round, workers, points, factor_size)
};

struct ResetsLaunch {
  const Path* paths;
  int64_t batch;
  int64_t most;
  Real* times;
  int64_t* events;
};

// What things cost on a GPU. The values are in prices/gpu_*.toml. They are fitted together, so each
// is a weight in this model rather than a measure of the chip.
#pragma once

namespace ckpy {

struct Prices {
  // Seconds.
  double launch;
  double merge_launch;
  double apply_launch;
  double latency;        // of one trip to memory
  double barrier;        // blocks publish, meet and read back
  double barrier_block;  // more, for each block of the grid
  double round;          // a resident block drains and starts on its next slab
  double split_round;    // the same, where it then waits for others
  double group_round;    // more for each slab of groups, which no other block hides
  double partial_byte;   // a block reads one byte of partial states
  double instruction;    // a unit issues one instruction for one thread

  double read_share;      // of the rated speed, that reading reaches
  double unit_share;      // a unit alone can pull this many times its even share
  double cache_share;     // of the last cache, that survives from pass to pass
  double hiding_threads;  // with this few on a unit, it issues at half speed
  // Memory and threads overlap imperfectly: their times add up as a norm of this order.
  double overlap_order;
  double last_wave;  // the share of a last, partial wave that runs alone

  // Memory.
  double return_byte;      // a byte that a resident block goes back for
  double bypass_byte;      // one that bypasses its ring: a residual, a mask
  double crowded_byte;     // a byte of columns whose splits share a unit
  double short_run_bytes;  // lost each time that a tile moves on within a long row
  // Bytes lost on each piece of a row: to straddling sectors, and to being a single one.
  double straddle_bytes;
  double written_straddle_bytes;  // more, where the piece is written
  double short_piece_bytes;
  // Blocks that share a cache line each fetch it once they drift apart: by half after these tiles.
  double drift_bytes;
  double drift_tiles;
  double apply_drift_tiles;  // what a second pass counts as, for its writes
  double apply_piece_bytes;  // lost on each piece that it writes
  // Where a piece shares its lines, or its bursts, with one of another round.
  double shared_line_bytes;
  double shared_burst_bytes;

  // Instructions of one thread.
  double columns_address;  // to address a vector
  double planes_address;
  double strided_address;  // per loop
  double two_loops_address;
  double add_value;
  double variant_share;  // of a variant's own, that shows in the time
  double lone_share;     // of that, which a lone resident block shows once more
  double padded_value;   // for the waits for its marks, and a count of its own
  double write_value;
  double tile_load;      // for each load of a tile, whether it has data or not
  double close_state;    // at the end of each tile
  double edge_value;     // all told, for an element outside the vectors
  double column_output;  // to finish the output of a whole column
  double apply_setup;
  double apply_word;    // for each word of its coefficients
  double apply_column;  // for each column whose channel takes a division to find
  double accumulate_setup;
  double hold_setup;    // more, for a resident block
  double posted_state;  // for each state that goes through shared memory
  double gather_step;   // for each step of a team's merge
  double group_setup;   // more for a slab of groups
  double lone_turn;     // where cells are single elements: for each turn, and for each cell
  double lone_forward_cell;
  double lone_backward_cell;
  double crc_byte;
  // Against a sum: in the first pass, and to finish an output.
  double moments_work;
  double indexed_work;
  double indexed_output;

  // In a narrow tile.
  double staging_setup;
  double staging_copy;
  double flat_load;
  double piece_load;
  double staged_value;
  double staged_vector_value;
  double staged_read;  // what shared memory takes for each turn of its banks
  double staged_run_close;
  double staged_output;
  double written_run;
  double staged_moments;  // more, for each value
  double staged_index;
  double staged_double_share;  // in variant_share's place for f64, whose arithmetic is a long chain
  double lane_trips;           // the wait for one instruction, as trips to memory

  // In layer and RMS norm: for each element that a tile has room for, for each turn, and for each
  // value of each step of a sum across threads.
  double rows_forward_value;
  double rows_backward_value;
  double rows_single_value;
  double rows_irregular_value;  // in that one's place, if the plan is not regular
  double rows_held_value;
  double rows_turn;
  double rows_irregular_turn;
  double rows_nested_turn;
  double rows_exchange_step;
  double rows_setup;
  double rows_load;        // for each load's address
  double rows_ahead_load;  // more, if it is fetched a turn ahead
  double rows_post_step;   // for each value of each step of the sum of dscale and dbias
  // Instructions of a block that takes only one turn.
  double rows_once_value;
  double rows_once_setup;
  double rows_once_load;  // also for one past the row's end
  double rows_once_line;  // for each cache line that a wave's load touches
  // Wasted beside each contiguous piece: across rows, along one, and more if fetched ahead.
  double rows_across_bytes;
  double rows_straddle_bytes;  // more, if it straddles sectors
  double rows_drift_turns;     // after which that is half of what it will be
  double rows_along_bytes;
  double rows_ahead_bytes;
  double rows_waiting_byte;     // one of forward's columns, if they are not fetched ahead
  double rows_deep_byte;        // one that is fetched several turns ahead
  double rows_cached_sum_byte;  // one that is fetched to the second cache, beside dsum
  double rows_least_turn;       // seconds, however little a turn moves
  double rows_merge_launch;     // seconds for the merge of dscale and dbias
  double rows_cut_launches;     // seconds for a further pass and its merge
  // Of the trip to memory that a turn waits for, what a prefetch leaves; and a barrier's wait.
  double rows_prefetched_trip;
  double rows_cached_trip;  // if it goes only as far as the second cache
  double rows_barrier_trips;
  double rows_lone_barrier_trips;  // while a unit's only block waits, nothing else runs there
};

}  // namespace ckpy

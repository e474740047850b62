//! Divides a batch's attention into tiles.
//!
//! Rows whose sequences begin with the same pages share the tiles for those pages, so the keys are read once for
//! all of them. Long ranges of keys are then split until the tiles fill the GPU. A row that is in several tiles gets a
//! partial output from each, and a merge.

use std::cmp::Reverse;
use std::ops::Range;

use super::shared_prefix::visit_shared_prefixes;
use super::{AttentionShape, PAGE_SIZE, QuerySpan, SplitKvMerge, TILE_QUERIES, Tile, TileRow};
use crate::{NONE, to_u32};

/// The keys that a block takes at a time.
const BLOCK_KEYS: usize = 64;
/// Bounds the memory of partial outputs.
const MAX_SHARED_TILE_ROWS: usize = 1024;

#[derive(Debug, Default)]
pub struct AttentionTables {
    pub tiles: Vec<Tile>,
    pub tile_rows: Vec<TileRow>,
    /// One for each row, or none if no row has partial outputs.
    pub merges: Vec<SplitKvMerge>,
}

/// The most entries that a batch can need.
#[derive(Clone, Copy, Debug)]
pub struct TableSizes {
    pub tile_count: usize,
    pub tile_row_count: usize,
    pub partial_count: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct TilePlanner {
    rows_per_tile: usize,
    /// As many tiles as the GPU runs at once.
    resident_tile_count: usize,
    pub shares_prefixes: bool,
}

/// The most tiles and tile rows that a batch uses for shared prefixes. A graph's grid is padded to hold them.
fn get_sharing_limits(row_count: usize) -> (usize, usize) {
    (row_count.div_ceil(4) + 1, (2 * row_count).min(MAX_SHARED_TILE_ROWS))
}

impl TilePlanner {
    /// `resident_block_count` is how many blocks of the attention kernel the whole GPU runs at once.
    pub fn new(shape: AttentionShape, resident_block_count: usize) -> Self {
        Self {
            rows_per_tile: TILE_QUERIES / shape.group_size,
            resident_tile_count: resident_block_count.div_ceil(shape.kv_head_count),
            shares_prefixes: false,
        }
    }

    pub fn get_max_sizes(&self, row_count: usize) -> TableSizes {
        let (shared_tile_count, shared_row_count) = get_sharing_limits(row_count);
        TableSizes {
            tile_count: row_count + shared_tile_count + self.resident_tile_count,
            tile_row_count: row_count + shared_row_count,
            // A row that shares a prefix also has a partial output for its own keys.
            partial_count: 2 * shared_row_count + self.resident_tile_count * self.rows_per_tile,
        }
    }

    /// The page table is the pages of `spans`, one after another.
    pub fn plan_tiles(&self, spans: &[QuerySpan<'_>]) -> AttentionTables {
        // Each span's first row, and its offset in the page table.
        let mut offsets = Vec::with_capacity(spans.len());
        let (row_count, _) = spans.iter().fold((0, 0), |(first_row, first_page), span| {
            offsets.push((first_row, first_page));
            (first_row + span.row_count, first_page + span.pages.len())
        });
        let mut tables = AttentionTables::default();
        let mut add_tiles = |span_indices: &[usize], keys: Range<usize>| {
            let first_tile_row = tables.tile_rows.len();
            for &index in span_indices {
                tables.tile_rows.extend((0..spans[index].row_count).map(|row| TileRow {
                    row: to_u32(offsets[index].0 + row),
                    position: to_u32(spans[index].first_position + row),
                    ..TileRow::default()
                }));
            }
            let tile_rows = tables.tile_rows[first_tile_row..].chunks(self.rows_per_tile);
            tables.tiles.extend(tile_rows.enumerate().map(|(tile_index, rows)| {
                let get_end_key = |row: &TileRow| to_u32(keys.end).min(row.position + 1);
                Tile {
                    first_tile_row: to_u32(first_tile_row + tile_index * self.rows_per_tile),
                    row_count: to_u32(rows.len()),
                    page_table_offset: to_u32(offsets[span_indices[0]].1),
                    first_key: to_u32(keys.start),
                    end_key: get_end_key(&rows[rows.len() - 1]),
                    cached_key_count: to_u32(spans[span_indices[0]].cached_key_count),
                    partial_offset: NONE,
                    unmasked_end_key: get_end_key(&rows[0]),
                }
            }));
        };

        let mut first_unshared_keys = vec![0; spans.len()];
        if self.shares_prefixes {
            // A span that fills over half of a tile by itself has little to gain.
            let candidates =
                spans.iter().enumerate().filter(|(_, span)| 2 * span.row_count <= self.rows_per_tile);
            let mut sequences = Vec::from_iter(
                candidates.map(|(index, span)| (index, &span.pages[..span.cached_key_count / PAGE_SIZE])),
            );
            let (mut tile_budget, mut row_budget) = get_sharing_limits(row_count);
            visit_shared_prefixes(&mut sequences, |group, pages| {
                let span_indices = Vec::from_iter(group.iter().map(|&(index, _)| index));
                let shared_row_count: usize = span_indices.iter().map(|&index| spans[index].row_count).sum();
                let tile_count = shared_row_count.div_ceil(self.rows_per_tile);
                if tile_count > tile_budget || shared_row_count > row_budget {
                    return false;
                }
                (tile_budget, row_budget) = (tile_budget - tile_count, row_budget - shared_row_count);
                add_tiles(&span_indices, pages.start * PAGE_SIZE..pages.end * PAGE_SIZE);
                span_indices.iter().for_each(|&index| first_unshared_keys[index] = pages.end * PAGE_SIZE);
                true
            });
        }
        for (index, (span, first_key)) in spans.iter().zip(first_unshared_keys).enumerate() {
            add_tiles(&[index], first_key..span.first_position + span.row_count);
        }
        self.split_keys(&mut tables, row_count);
        tables
    }

    /// Splits the tiles until they fill the GPU, and gives each row its partial outputs.
    fn split_keys(
        &self,
        AttentionTables { tiles, tile_rows, merges }: &mut AttentionTables,
        row_count: usize,
    ) {
        let count_blocks = |tile: &Tile| ((tile.end_key - tile.first_key) as usize).div_ceil(BLOCK_KEYS);
        let blocks_per_split =
            tiles.iter().map(count_blocks).sum::<usize>().div_ceil(self.resident_tile_count);
        // Rounded down, since a few blocks more than fit at once would take a whole second wave.
        let count_splits = |tile: &Tile| (count_blocks(tile) / blocks_per_split).max(1);
        let get_rows =
            |tile: &Tile| tile.first_tile_row as usize..(tile.first_tile_row + tile.row_count) as usize;

        merges.resize(row_count, SplitKvMerge::default());
        for tile in &*tiles {
            for tile_row in &mut tile_rows[get_rows(tile)] {
                let merge = &mut merges[tile_row.row as usize];
                tile_row.first_partial = merge.partial_count;
                merge.partial_count += to_u32(count_splits(tile));
            }
        }
        let mut partial_count = 0;
        for merge in merges.iter_mut() {
            // A row that is in one tile is written directly to the output.
            let count = if merge.partial_count > 1 { merge.partial_count } else { 0 };
            *merge = SplitKvMerge { first_partial: partial_count, partial_count: count };
            partial_count += count;
        }
        tile_rows.iter_mut().for_each(|row| row.first_partial += merges[row.row as usize].first_partial);

        for tile in std::mem::take(tiles) {
            let is_merged = merges[tile_rows[tile.first_tile_row as usize].row as usize].partial_count > 0;
            let split_count = count_splits(&tile);
            let get_boundary = |split: usize| {
                tile.end_key
                    .min(tile.first_key + to_u32(split * count_blocks(&tile) / split_count * BLOCK_KEYS))
            };
            tiles.extend((0..split_count).map(|split| Tile {
                first_key: get_boundary(split),
                end_key: get_boundary(split + 1),
                partial_offset: if is_merged { to_u32(split) } else { NONE },
                ..tile
            }));
        }
        // Blocks start in about this order, and a long one that started late would leave the other SMs idle.
        tiles.sort_by_key(|tile| Reverse(count_blocks(tile)));
        if partial_count == 0 {
            merges.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QWEN_7B: AttentionShape = AttentionShape { kv_head_count: 4, group_size: 7, head_size: 128 };
    const H100_BLOCKS: usize = 3 * 132;

    fn build_span(pages: &[u32], first_position: usize, row_count: usize) -> QuerySpan<'_> {
        QuerySpan { first_position, row_count, cached_key_count: first_position, pages }
    }

    /// Page tables that copy a random prefix of an earlier one, with their first positions and row counts.
    fn generate_sequences(rng: &mut fastrand::Rng) -> Vec<(Vec<u32>, usize, usize)> {
        let (mut sequences, mut new_pages) = (Vec::<(Vec<u32>, usize, usize)>::new(), 0..);
        let max_row_count = rng.choice([1, 4, 30]).unwrap();
        for _ in 0..rng.usize(1..60) {
            let mut pages = rng.choice(&sequences).map_or_else(Vec::new, |(pages, position, _)| {
                pages[..rng.usize(..=position / 8).min(position / PAGE_SIZE)].to_vec()
            });
            let max_suffix = 1 << rng.u32(..12);
            let (position, row_count) =
                (pages.len() * PAGE_SIZE + rng.usize(..max_suffix), rng.usize(1..=max_row_count));
            pages.resize_with((position + row_count).div_ceil(PAGE_SIZE), || new_pages.next().unwrap());
            sequences.push((pages, position, row_count));
        }
        sequences
    }

    #[test]
    fn tiles_cover_each_key_of_each_row_once_within_the_table_sizes() {
        let (mut rng, mut sharing_batch_count) = (fastrand::Rng::with_seed(1), 0);
        for iteration in 0..1000 {
            let max_group_size = rng.choice([8, 64]).unwrap();
            let shape = AttentionShape {
                kv_head_count: rng.usize(1..9),
                group_size: rng.usize(1..=max_group_size),
                head_size: 64,
            };
            let planner = TilePlanner {
                shares_prefixes: iteration % 4 > 0,
                ..TilePlanner::new(shape, rng.usize(1..600))
            };
            let sequences = generate_sequences(&mut rng);
            let spans = Vec::from_iter(
                sequences.iter().map(|(pages, position, count)| build_span(pages, *position, *count)),
            );
            let page_table = Vec::from_iter(spans.iter().flat_map(|span| span.pages).copied());
            let rows = Vec::from_iter(
                spans
                    .iter()
                    .flat_map(|span| (0..span.row_count).map(|row| (span.pages, span.first_position + row))),
            );
            let AttentionTables { tiles, tile_rows, merges } = planner.plan_tiles(&spans);
            let sizes = planner.get_max_sizes(rows.len());
            assert!(tiles.len() <= sizes.tile_count && tile_rows.len() <= sizes.tile_row_count);
            sharing_batch_count += usize::from(tile_rows.len() > rows.len());

            let (mut key_ranges, mut partials) = (vec![Vec::new(); rows.len()], vec![Vec::new(); rows.len()]);
            for tile in tiles {
                assert!(tile.first_key < tile.end_key && (tile.first_key as usize).is_multiple_of(PAGE_SIZE));
                assert!(tile.row_count as usize * shape.group_size <= TILE_QUERIES);
                let page_range =
                    tile.first_key as usize / PAGE_SIZE..(tile.end_key as usize).div_ceil(PAGE_SIZE);
                for tile_row in &tile_rows[tile.first_tile_row as usize..][..tile.row_count as usize] {
                    let (row, (pages, position)) = (tile_row.row as usize, rows[tile_row.row as usize]);
                    assert_eq!(tile_row.position as usize, position);
                    assert_eq!(
                        page_table[tile.page_table_offset as usize..][page_range.clone()],
                        pages[page_range.clone()]
                    );
                    // The kernel applies no mask to a block of keys that ends by `unmasked_end_key`.
                    assert!(tile.unmasked_end_key <= tile_row.position + 1);
                    assert!(
                        tile.unmasked_end_key <= tile.end_key
                            || ((tile.end_key - tile.first_key) as usize).is_multiple_of(BLOCK_KEYS)
                    );
                    key_ranges[row].push(tile.first_key..tile.end_key.min(tile_row.position + 1));
                    partials[row].extend(
                        (tile.partial_offset != NONE).then(|| tile_row.first_partial + tile.partial_offset),
                    );
                }
            }
            let mut partial_count = 0;
            for (row, (mut ranges, mut partials)) in key_ranges.into_iter().zip(partials).enumerate() {
                let merge = merges.get(row).copied().unwrap_or_default();
                partials.sort_unstable();
                assert_eq!(partials, Vec::from_iter(partial_count..partial_count + merge.partial_count));
                assert!(
                    ranges.len() == 1
                        || (merge.first_partial, ranges.len()) == (partial_count, partials.len())
                );
                partial_count += merge.partial_count;
                ranges.retain(|range| !range.is_empty());
                ranges.sort_by_key(|range| range.start);
                let end_key =
                    ranges.iter().try_fold(0, |end_key, range| (range.start == end_key).then_some(range.end));
                assert_eq!(end_key, Some(to_u32(rows[row].1 + 1)));
            }
            assert!(partial_count as usize <= sizes.partial_count);
        }
        assert!(sharing_batch_count > 300, "{sharing_batch_count}");
    }

    #[test]
    fn split_kv_fills_an_h100_with_one_long_sequence() {
        let pages = Vec::from_iter(0..2001);
        let tables = TilePlanner::new(QWEN_7B, H100_BLOCKS).plan_tiles(&[build_span(&pages, 32_000, 8)]);
        assert!((2 * 132..=H100_BLOCKS).contains(&(4 * tables.tiles.len())), "{}", tables.tiles.len());
    }

    #[test]
    fn shared_prefix_is_read_once_per_tile() {
        // Two applications of 18 sequences each, whose prompts begin with the same page.
        let page_tables = Vec::from_iter((0..36).map(|index| {
            Vec::from_iter(
                [0].into_iter().chain((1..100).map(|page| page + index % 2 * 100)).chain([1000 + index]),
            )
        }));
        let spans = Vec::from_iter(page_tables.iter().map(|pages| build_span(pages, 1600, 1)));
        let key_counts = [false, true].map(|shares_prefixes| {
            let tables =
                TilePlanner { shares_prefixes, ..TilePlanner::new(QWEN_7B, H100_BLOCKS) }.plan_tiles(&spans);
            tables.tiles.iter().map(|tile| tile.end_key - tile.first_key).sum::<u32>()
        });
        assert_eq!(key_counts, [36 * 1601, 4 * 1600 + 36]);
    }
}

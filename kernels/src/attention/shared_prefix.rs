//! Finds the runs of pages that several sequences of a batch have in common.

use std::ops::Range;

/// Reading a shorter run once saves less than merging its partial output costs.
pub(super) const MIN_SHARED_PAGES: usize = 16;

/// Calls `try_share` for each run with the indices of its sequences, outermost run first. If it returns
/// false, the run's pages become part of the runs nested in it.
///
/// Each entry of `sequences` is a sequence's index, and the pages that it may share.
pub(super) fn visit_shared_prefixes(
    sequences: &mut [(usize, &[u32])],
    mut try_share: impl FnMut(&[(usize, &[u32])], Range<usize>) -> bool,
) {
    // Each group has its first page that is in no run yet, and a count of pages known to be equal.
    let mut groups = vec![(sequences, 0, 0)];
    while let Some((group, mut first_page, equal_count)) = groups.pop() {
        let [(_, first_pages), others @ ..] = &*group else { continue };
        if others.is_empty() {
            continue;
        }
        let end_page = others.iter().fold(first_pages.len(), |end_page, (_, pages)| {
            equal_count + count_equal_pages(&first_pages[equal_count..end_page], &pages[equal_count..])
        });
        if end_page - first_page >= MIN_SHARED_PAGES && try_share(group, first_page..end_page) {
            first_page = end_page;
        }
        group.sort_by_key(|(_, pages)| pages.get(end_page).copied());
        let subgroups =
            group.chunk_by_mut(|(_, a), (_, b)| a.len() > end_page && a.get(end_page) == b.get(end_page));
        groups.extend(subgroups.map(|subgroup| (subgroup, first_page, end_page)));
    }
}

fn count_equal_pages(a: &[u32], b: &[u32]) -> usize {
    // Most calls end here, in one `memcmp`.
    if b.starts_with(a) { a.len() } else { a.iter().zip(b).take_while(|(a, b)| a == b).count() }
}

//! The pool of KV pages, and the prefix cache over it.
//!
//! A full page is cached once its keys and values are computed, under its tokens and the page before it. A cached
//! page with a `ref_count` of zero stays in the cache until the pool has no free page.
//!
//! A sequence that references a page references all the pages before it, and frees them last to first. A page is
//! therefore evicted before its parent, and no key can name a page that has since been reused.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sgr_executor::{PageId, TokenId};

/// The pages of one sequence.
pub(crate) struct PageTable {
    pages: Vec<PageId>,
    /// How many of the first pages are in the cache, and so read-only.
    cached_page_count: usize,
    scope: Option<Arc<str>>,
}

impl PageTable {
    pub fn new(scope: Option<Arc<str>>) -> Self {
        Self { pages: Vec::new(), cached_page_count: 0, scope }
    }

    pub fn get_page_ids(&self) -> &[PageId] {
        &self.pages
    }

    pub fn get_scope(&self) -> Option<&str> {
        self.scope.as_deref()
    }

    /// The key of the first page that is not cached, if it had `tokens`.
    fn build_next_key(&self, tokens: &[TokenId]) -> PrefixKey {
        let parent = match self.pages[..self.cached_page_count].last() {
            Some(&page) => Parent::Page(page),
            None => Parent::Scope(self.scope.clone()),
        };
        PrefixKey { parent, tokens: tokens.into() }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Parent {
    Scope(Option<Arc<str>>),
    Page(PageId),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct PrefixKey {
    parent: Parent,
    tokens: Arc<[TokenId]>,
}

#[derive(Clone, Default)]
struct Page {
    ref_count: usize,
    key: Option<PrefixKey>,
    freed_at: u64,
}

pub(crate) struct KvCache {
    page_size: usize,
    pages: Vec<Page>,
    /// A stack, so that memory which is already resident is used first.
    free_page_ids: Vec<PageId>,
    cache: HashMap<PrefixKey, PageId>,
    /// The cached pages that no sequence references, by `freed_at`.
    evictable: BTreeMap<u64, PageId>,
    clock: u64,
}

impl KvCache {
    pub fn new(page_count: usize, page_size: usize) -> Self {
        Self {
            page_size,
            pages: vec![Page::default(); page_count],
            free_page_ids: (0..page_count as PageId).rev().collect(),
            cache: HashMap::new(),
            evictable: BTreeMap::new(),
            clock: 0,
        }
    }

    pub fn get_page_size(&self) -> usize {
        self.page_size
    }

    /// How many pages no sequence references.
    pub fn count_available_pages(&self) -> usize {
        self.free_page_ids.len() + self.evictable.len()
    }

    /// The share of pages that a sequence references.
    pub fn get_usage(&self) -> f64 {
        1.0 - self.count_available_pages() as f64 / self.pages.len() as f64
    }

    pub fn are_all_pages_available(&self) -> bool {
        self.count_available_pages() == self.pages.len()
    }

    /// Gives an empty table the cached pages that `tokens` begin with, and returns the positions covered.
    pub fn match_prefix(&mut self, table: &mut PageTable, tokens: &[TokenId]) -> usize {
        for tokens in tokens.chunks_exact(self.page_size) {
            let Some(&page) = self.cache.get(&table.build_next_key(tokens)) else { break };
            self.increment_ref_count(page);
            table.pages.push(page);
            table.cached_page_count += 1;
        }
        table.cached_page_count * self.page_size
    }

    /// Makes the table cover `token_count` positions. If there are too few pages, changes nothing and returns false.
    pub fn allocate_slots(&mut self, table: &mut PageTable, token_count: usize) -> bool {
        let missing_page_count = token_count.div_ceil(self.page_size).saturating_sub(table.pages.len());
        if missing_page_count > self.count_available_pages() {
            return false;
        }
        table.pages.extend(std::iter::from_fn(|| self.allocate_page()).take(missing_page_count));
        true
    }

    /// Caches the pages that `computed_tokens` fills. A page that is cached already replaces the table's copy.
    pub fn cache_full_pages(&mut self, table: &mut PageTable, computed_tokens: &[TokenId]) {
        for tokens in computed_tokens.chunks_exact(self.page_size).skip(table.cached_page_count) {
            let key = table.build_next_key(tokens);
            let own_page = table.pages[table.cached_page_count];
            if let Some(&cached) = self.cache.get(&key) {
                self.increment_ref_count(cached);
                self.decrement_ref_count(own_page);
                table.pages[table.cached_page_count] = cached;
            } else {
                self.pages[own_page as usize].key = Some(key.clone());
                self.cache.insert(key, own_page);
            }
            table.cached_page_count += 1;
        }
    }

    pub fn free_pages(&mut self, table: &mut PageTable) {
        table.cached_page_count = 0;
        while let Some(page) = table.pages.pop() {
            self.decrement_ref_count(page);
        }
    }

    fn allocate_page(&mut self) -> Option<PageId> {
        let id = self.free_page_ids.pop().or_else(|| Some(self.evictable.pop_first()?.1))?;
        let page = &mut self.pages[id as usize];
        if let Some(key) = page.key.take() {
            self.cache.remove(&key);
        }
        page.ref_count = 1;
        Some(id)
    }

    fn increment_ref_count(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        if page.ref_count == 0 {
            self.evictable.remove(&page.freed_at);
        }
        page.ref_count += 1;
    }

    fn decrement_ref_count(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        page.ref_count -= 1;
        if page.ref_count > 0 {
            return;
        }
        if page.key.is_some() {
            self.clock += 1;
            page.freed_at = self.clock;
            self.evictable.insert(self.clock, id);
        } else {
            self.free_page_ids.push(id);
        }
    }
}

//! The part of a row that describes one field of `JobChange`: when the change is allowed, what it
//! does to a specification, and how `scontrol update` and the submit filter write it.

use std::mem::{Discriminant, discriminant};

use muster_proto::v1::job_change::Field;
use muster_proto::v1::{JobSpec, Sizing};
use serde_json::Value as Json;

use super::filter::FilterField;
use super::value::OptionInput;

/// A variant of [`Field`] that holds a `T`. Write it as `variant!(Account)`.
pub(super) struct ChangeVariant<T> {
    pub wrap: fn(T) -> Field,
    pub unwrap: fn(Field) -> Option<T>,
}

macro_rules! variant {
    ($name:ident) => {
        $crate::job_options::change::ChangeVariant {
            wrap: Field::$name,
            unwrap: |field| if let Field::$name(new) = field { Some(new) } else { None },
        }
    };
}

pub(super) use variant;

type SpecEditor = Box<dyn Fn(&mut JobSpec, Field) + Send + Sync>;
type ChangeDescriber = Box<dyn Fn(Field) -> Json + Send + Sync>;
type KeyParser = Box<dyn Fn(OptionInput) -> Option<Field> + Send + Sync>;

/// What one kind of change does to a job, and when it is allowed.
pub struct ChangeRule {
    pub(super) kind: Discriminant<Field>,
    /// Whether the change is refused once the job has started.
    pub needs_pending_job: bool,
    /// Whether the change bears on where the job may run, so that a pending job is admitted again.
    pub readmits: bool,
    /// Whether only an operator may make the change.
    pub needs_operator: bool,
    /// Copies the changed field into the job's [`Sizing`] for each partition, in place of a default.
    pub replace_default: Option<fn(&mut Sizing, Sizing)>,
    edit: SpecEditor,
    for_filter: Option<(&'static str, ChangeDescriber)>,
}

impl ChangeRule {
    /// Makes the change, which must be of this rule's kind. It does not check the new value.
    pub fn apply(&self, spec: &mut JobSpec, change: Field) {
        debug_assert!(discriminant(&change) == self.kind);
        spec.resources.get_or_insert_default();
        (self.edit)(spec, change);
    }

    /// The name and the value under which the submit filter sees the change in an update.
    pub fn for_filter(&self, change: Field) -> Option<(&'static str, Json)> {
        self.for_filter.as_ref().map(|(name, describe)| (*name, describe(change)))
    }
}

/// A key of `scontrol update` for jobs.
pub struct UpdateKey {
    pub name: &'static str,
    /// The length of the shortest abbreviation.
    pub shortest: usize,
    /// Returns `None` for a bad value.
    pub parse: KeyParser,
}

/// Builds the rule, the keys and the filter's field for a change whose new value is a `T`.
pub(super) struct ChangeBuilder<T> {
    variant: ChangeVariant<T>,
    edit: fn(&mut JobSpec, T),
    pub rule: ChangeRule,
    pub update_keys: Vec<UpdateKey>,
    pub filter_field: Option<FilterField>,
}

/// A change that any live job can take. `edit` puts the new value into the specification.
pub(super) fn any_time<T: Default + 'static>(
    variant: ChangeVariant<T>,
    edit: fn(&mut JobSpec, T),
) -> ChangeBuilder<T> {
    let ChangeVariant { wrap, unwrap } = variant;
    let rule = ChangeRule {
        kind: discriminant(&wrap(T::default())),
        needs_pending_job: false,
        readmits: false,
        needs_operator: false,
        replace_default: None,
        edit: Box::new(move |spec, change| {
            if let Some(new) = unwrap(change) {
                edit(spec, new);
            }
        }),
        for_filter: None,
    };
    ChangeBuilder { variant, edit, rule, update_keys: Vec::new(), filter_field: None }
}

/// A change that only a pending job can take.
pub(super) fn while_pending<T: Default + 'static>(
    variant: ChangeVariant<T>,
    edit: fn(&mut JobSpec, T),
) -> ChangeBuilder<T> {
    let mut change = any_time(variant, edit);
    change.rule.needs_pending_job = true;
    change
}

impl<T: 'static> ChangeBuilder<T> {
    /// See [`ChangeRule::readmits`].
    pub fn readmits(mut self) -> Self {
        self.rule.readmits = true;
        self
    }

    /// See [`ChangeRule::needs_operator`].
    pub fn needs_operator(mut self) -> Self {
        self.rule.needs_operator = true;
        self
    }

    /// See [`ChangeRule::replace_default`].
    pub fn replaces_default(mut self, copy: fn(&mut Sizing, Sizing)) -> Self {
        self.rule.replace_default = Some(copy);
        self
    }

    /// Adds a key of `scontrol update`, which may be abbreviated to `shortest` letters.
    pub fn key(
        mut self,
        name: &'static str,
        shortest: usize,
        parse: fn(OptionInput) -> Option<T>,
    ) -> Self {
        let wrap = self.variant.wrap;
        let parse: KeyParser = Box::new(move |value| parse(value).map(wrap));
        self.update_keys.push(UpdateKey { name, shortest, parse });
        self
    }

    /// The submit filter sees this field as `get` writes it, and sets it in the form that `parse`
    /// reads. Sites' programs depend on each name and form, so neither may ever change.
    pub fn filter(
        mut self,
        name: &'static str,
        get: fn(&JobSpec) -> Json,
        parse: fn(&Json) -> Option<T>,
    ) -> Self {
        let ChangeVariant { wrap, unwrap } = self.variant;
        let edit = self.edit;
        let describe = move |change| {
            let mut spec = JobSpec::default();
            if let Some(new) = unwrap(change) {
                edit(&mut spec, new);
            }
            get(&spec)
        };
        self.rule.for_filter = Some((name, Box::new(describe)));
        self.filter_field =
            Some(FilterField { name, get, set: Some(Box::new(move |json| parse(json).map(wrap))) });
        self
    }

    /// For a change that is no field of a job. The submit filter sees it in an update, and cannot set it.
    pub fn filter_reads(mut self, name: &'static str) -> Self
    where
        T: Into<Json>,
    {
        let unwrap = self.variant.unwrap;
        self.rule.for_filter = Some((name, Box::new(move |change| unwrap(change).into())));
        self
    }
}

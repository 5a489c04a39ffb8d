//! Answers `muster statement` and `muster period list`.

use std::io;

use muster_core::view::statement::{Books, statement};
use muster_proto::v1::{Answer, ClosedPeriod, StatementQuery};

use super::context::QueryContext;
use crate::error::RequestError;

impl QueryContext {
    pub fn statement(&self, query: StatementQuery) -> Result<Answer, RequestError> {
        let present = Books::new(&self.state, self.head());
        let statement = statement(query, &present, &self.history, &self.privacy())?;
        Ok(Answer { statement: Some(statement), ..self.heading() })
    }

    pub fn closed_periods(&self) -> io::Result<Answer> {
        let closed = self.state.closed_periods();
        let periods = (0..closed.count()).map(|number| {
            let head = Some(self.history.closing_head(number)?);
            Ok(ClosedPeriod { period: Some(closed.period(number).into()), head })
        });
        Ok(Answer { closed_periods: periods.collect::<io::Result<_>>()?, ..self.heading() })
    }
}
